//! The recorder and the reader, through real files.

use std::fs;
use std::path::Path;
use std::time::Duration;

use probe_core::dtype::Dtype;
use probe_core::dump::{Dump, Ending};
use probe_core::error::Error;
use probe_core::format::folder::{Peers, claim};
use probe_core::format::manifest::Task;
use probe_core::format::record::{CallKind, Outcome, RowRun, Site};
use probe_core::recorder::{Delivery, Keep, OnFull, Options, Place, Recorder, Slots, Track};
use probe_core::value::{Content, Layout, Value};
use probe_core::view::View;

const PATIENCE: Duration = Duration::from_secs(60);

fn payload(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64).flat_map(|index| ((seed * 1000 + index) as f32).to_le_bytes()).collect()
}

fn slots(recorder: &Recorder, name: &str, bytes: &[u8]) -> Slots {
    let view = View::new(Layout::contiguous(Dtype::F32, &[bytes.len() / 4]), bytes).unwrap();
    let mut slots = Slots::default();
    if !slots.push_if_small(name, &view, Keep::Elements) {
        slots.push(name, Value::Tensor(recorder.snapshot(view, Keep::Elements)));
    }
    slots
}

/// Step `n` turns payload `n` into payload `n + 1`.
fn record_step(recorder: &Recorder, track: &mut Track, step: u64, len: usize) {
    recorder.set_step(step);
    track.enter(&Site::new(CallKind::Module, "layer", "Layer"), slots(recorder, "input.0", &payload(step, len)));
    track.exit(Outcome::Returned, slots(recorder, "output.0", &payload(step + 1, len)));
}

/// Records a tensor of `len` elements, and `numbers` integers. The writer waits at it until it is delivered.
fn stall_writer(recorder: &Recorder, track: &mut Track, len: usize, numbers: i64) -> Delivery {
    let mut delivery = recorder.delivery();
    let place = Place { offset: 0, is_summary: false };
    let awaited = delivery.add(Layout::contiguous(Dtype::F32, &[len]), Keep::Elements, place);
    let mut held = Slots::default();
    held.push("x", Value::Tensor(awaited));
    (0..numbers).for_each(|number| held.push("n", Value::Int(number)));
    track.enter(&Site::new(CallKind::Saved, "held", ""), held);
    track.exit(Outcome::Returned, Slots::default());
    delivery
}

fn record(options: Options, steps: u64, len: usize) {
    let recorder = Recorder::open(options);
    let mut track = recorder.track();
    (0..steps).for_each(|step| record_step(&recorder, &mut track, step, len));
    assert!(recorder.close(PATIENCE));
}

/// Reads everything, checks it against what was recorded, and counts the tensors whose elements are there.
fn verified_tensors(path: &Path, len: usize) -> Result<usize, Error> {
    let (dump, mut count) = (Dump::open(path)?, 0);
    for rank in &dump.ranks {
        for &number in &rank.steps {
            for call in rank.step(number)?.calls {
                for (seed, slot) in (number..).zip(call.all_slots()) {
                    let tensor = slot.value.tensor().unwrap();
                    match rank.elements(tensor)? {
                        Some(bytes) => assert_eq!(*bytes, payload(seed, len)),
                        None => assert!(tensor.gap),
                    }
                    count += usize::from(!tensor.gap);
                }
            }
        }
    }
    Ok(count)
}

#[test]
fn equal_payloads_are_stored_once() {
    let folder = tempfile::tempdir().unwrap();
    record(Options::new(folder.path(), Task::Tensor), 5, 256);
    assert_eq!(verified_tensors(folder.path(), 256).unwrap(), 10);
    assert_eq!(fs::metadata(folder.path().join("rank0/data-00000.bin")).unwrap().len(), 6 * 1024);
}

#[test]
fn a_file_cut_at_any_byte_gives_only_what_was_recorded_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    record(Options::new(folder.path(), Task::Tensor), 3, 16);
    for name in ["rank0/index.bin", "rank0/data-00000.bin"] {
        let (path, mut most) = (folder.path().join(name), 0);
        let whole = fs::read(&path).unwrap();
        for len in 0..whole.len() {
            fs::write(&path, &whole[..len]).unwrap();
            let count = verified_tensors(folder.path(), 16).unwrap();
            let is_torn = matches!(Dump::open(folder.path()).unwrap().ranks[0].ending, Ending::Torn(_));
            assert!(count >= most && (is_torn || count < 6), "{name} cut at {len}");
            most = count;
        }
        assert!(most >= 5, "{name} loses more than its tail");
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn any_flipped_byte_is_reported_as_damage_to_its_file() {
    let folder = tempfile::tempdir().unwrap();
    record(Options::new(folder.path(), Task::Tensor), 3, 16);
    for name in ["rank0/index.bin", "rank0/data-00000.bin"] {
        let path = folder.path().join(name);
        let mut bytes = fs::read(&path).unwrap();
        for at in 0..bytes.len() {
            bytes[at] ^= 0x10;
            fs::write(&path, &bytes).unwrap();
            let error = verified_tensors(folder.path(), 16).unwrap_err();
            assert!(matches!(&error, Error::Damaged { path: named, .. } if *named == path), "{name} at {at}: {error}");
            bytes[at] ^= 0x10;
        }
        fs::write(&path, bytes).unwrap();
    }
}

#[test]
fn a_stalled_writer_bounds_memory_and_every_loss_is_counted() {
    // The small tensors travel in pages, and the large ones apart.
    [256, 4096].into_iter().for_each(record_with_a_stalled_writer);
}

fn record_with_a_stalled_writer(len: usize) {
    const QUEUE: usize = 1 << 20;
    const STEPS: u64 = 2000;
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::open(Options { queue_bytes: QUEUE, ..Options::new(folder.path(), Task::Tensor) });
    let mut track = recorder.track();
    let delivery = stall_writer(&recorder, &mut track, len, 0);
    for step in 1..=STEPS {
        record_step(&recorder, &mut track, step, len);
        assert!(recorder.queued_bytes() <= QUEUE * 7 / 8);
    }
    delivery.complete(&payload(0, len), 0);
    assert!(recorder.close(PATIENCE));

    let whole = verified_tensors(folder.path(), len).unwrap() as u64;
    let rank = &Dump::open(folder.path()).unwrap().ranks[0];
    let steps: Vec<_> = rank.steps.iter().map(|&number| rank.step(number).unwrap()).collect();
    let tensors = steps.iter().flat_map(|step| &step.calls).flat_map(|call| call.all_slots());
    assert!(
        tensors.filter_map(|slot| slot.value.tensor()).any(|t| t.gap && matches!(t.content, Content::Sketch { .. }))
    );
    assert!(rank.dropped_records() > 0);
    assert_eq!(whole + rank.dropped_records() + steps.iter().map(|step| step.gaps()).sum::<u64>(), 2 * STEPS + 1);
}

#[test]
fn a_writer_that_unpacks_a_call_from_a_full_queue_keeps_to_the_bound() {
    const QUEUE: usize = 1 << 20;
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::open(Options { queue_bytes: QUEUE, ..Options::new(folder.path(), Task::Tensor) });
    let mut track = recorder.track();
    // The second call is small in its page, and large once unpacked.
    let [first, second] = [0, 200].map(|numbers| stall_writer(&recorder, &mut track, 1, numbers));
    (1..=500).for_each(|step| record_step(&recorder, &mut track, step, 4096));
    first.complete(&payload(0, 1), 0);
    while recorder.progress() < 2 {
        std::thread::yield_now();
    }
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(1));
        assert!((QUEUE * 4 / 5..=QUEUE * 7 / 8).contains(&recorder.queued_bytes()));
    }
    second.complete(&payload(0, 1), 0);
    assert!(recorder.close(PATIENCE));
}

#[test]
fn blocking_loses_nothing_even_of_tensors_larger_than_the_queue() {
    let folder = tempfile::tempdir().unwrap();
    record(
        Options { queue_bytes: 1 << 16, on_full: OnFull::Block, ..Options::new(folder.path(), Task::Tensor) },
        20,
        1 << 15,
    );
    assert_eq!(verified_tensors(folder.path(), 1 << 15).unwrap(), 40);
}

#[test]
fn rows_and_open_calls_outlive_a_process_that_never_closes() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::open(Options::new(folder.path(), Task::Tensor));
    let rows = vec![RowRun {
        request: Some("r1".into()),
        rows: 2,
        first_position: Some(7),
        tokens: vec![5, 6],
        earlier_tokens: vec![],
    }];
    let sites = [Site::new(CallKind::Module, "attn", "Attention"), Site::new(CallKind::Operator, "Torch.bmm", "")];
    let mut track = recorder.track();
    while recorder.root().is_none() {
        std::thread::yield_now();
    }
    recorder.set_step(4);
    recorder.rows(4, rows.clone());
    sites.iter().for_each(|site| track.enter(site, Slots::default()));

    let Ending::Torn(trails) = Dump::open(folder.path()).unwrap().ranks.remove(0).ending else { panic!("not torn") };
    assert_eq!((trails[0].step, &trails[0].calls[..]), (4, &sites[..]));
    assert!(recorder.close(PATIENCE));
    let step = Dump::open(folder.path()).unwrap().ranks[0].step(4).unwrap();
    assert_eq!((step.module_of(1).unwrap().as_str(), &step.calls[1].outcome, &step.rows), ("attn", &None, &rows));
}

#[test]
fn ranks_that_start_at_once_share_a_folder_and_the_next_run_takes_a_sibling() {
    let folder = tempfile::tempdir().unwrap();
    let (path, peers) = (folder.path().join("run"), Peers::Concurrent("launch".into()));
    for expected in ["run", "run-2"] {
        let claims = std::thread::scope(|scope| {
            let (path, peers) = (&path, &peers);
            let ranks = [0, 1, 2, 3, 4, 5, 6, 7]
                .map(|rank| scope.spawn(move || claim(path, rank, peers, Default::default()).unwrap()));
            ranks.map(|rank| rank.join().unwrap())
        });
        assert!(claims.iter().all(|claim| claim.root.ends_with(expected) && claim.run == claims[0].run));
    }
    assert!(claim(&path, 8, &Peers::Nobody, Default::default()).unwrap().root.ends_with("run-3"));
}
