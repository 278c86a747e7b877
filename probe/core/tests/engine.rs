//! The interface for engines written in Rust.

use probe_core::dump::Dump;
use probe_core::engine::{Pass, Probe, Record, Tensor};
use probe_core::format::record::Outcome;

#[test]
fn passes_on_many_threads_are_steps_of_their_own() {
    // A pass is held across `await` in a task that may move between threads.
    fn is_send<T: Send + 'static>() {}
    is_send::<(Pass, Probe)>();

    let folder = tempfile::tempdir().unwrap();
    let probe = Probe::tensors(folder.path());
    let serve = |id: u32| {
        probe.forward(|pass| {
            pass.request("r", 0, &[id]);
            pass.module("outer", &vec![id], |pass| {
                pass.module("inner", &vec![id], |_| if id == 7 { Err("no") } else { Ok(vec![id]) })
            })
        })
    };
    std::thread::scope(|scope| (0..32).for_each(|id| _ = scope.spawn(move || serve(id))));
    assert!(probe.close());
    let rank = &Dump::open(folder.path()).unwrap().ranks[0];
    assert_eq!(rank.steps.len(), 32);
    for step in rank.steps.iter().map(|&number| rank.step(number).unwrap()) {
        let id = step.rows[0].tokens[0] as u32;
        assert_eq!(*rank.elements(step.calls[1].inputs[0].value.tensor().unwrap()).unwrap().unwrap(), id.to_le_bytes());
        assert_eq!((step.calls[1].parent, step.calls[1].outcome == Some(Outcome::Returned)), (Some(0), id != 7));
    }
}

#[test]
fn nothing_is_read_while_recording_is_off() {
    struct OnDevice;
    impl Record for OnDevice {
        fn tensors(&self) -> Vec<Tensor<'_>> {
            panic!("it was copied")
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let paused = Probe::tensors(folder.path());
    paused.set_on(false);
    for probe in [Probe::off(), paused] {
        assert!(probe.forward(|pass| pass.module("m", &OnDevice, |_| Ok::<_, String>(OnDevice))).is_ok());
    }
}
