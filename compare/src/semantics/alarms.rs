//! The alarms of a dump's watch, with those that only show when its engines' ledgers are laid side by side.

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use probe_core::format::alarm::{Alarm, Cause, Found, Objection};
use probe_core::format::manifest::selects;
use probe_core::value::Name;
use probe_core::watch::{Watcher, note};

use super::tokens::{Tokens, Unit};
use crate::base::Both;

#[derive(Clone)]
pub struct RankAlarm {
    pub rank: u32,
    pub alarm: Alarm,
}

impl RankAlarm {
    pub fn objection(&self) -> Option<&Objection> {
        if let Cause::State(objection) = &self.alarm.cause { Some(objection) } else { None }
    }
}

/// What the target's ledger objects to. A program that edits its cache on purpose does so in the golden run too.
pub fn objections(dumps: Both<&Dump>, tokens: &Both<Tokens>) -> Result<Vec<RankAlarm>> {
    let steps = &dumps.target.ranks[0].manifest.steps;
    if dumps.golden.ranks.iter().flat_map(|rank| &rank.watch.alarms).any(is_of_state) {
        return Ok(Vec::new());
    }
    let mut alarms = of_dump(dumps.target, &tokens.target)?;
    alarms.retain(|it| is_of_state(&it.alarm) && selects(steps, it.alarm.step));
    Ok(alarms)
}

/// In the order of their steps. Requests have the names that `tokens` gives them.
pub fn of_dump(dump: &Dump, tokens: &Tokens) -> Result<Vec<RankAlarm>> {
    let mut all = Vec::new();
    for (index, rank) in dump.ranks.iter().enumerate() {
        let mut alarms = rank.watch.alarms.clone();
        let alike = tokens.alike_in_each_replica(index).map(|(_, other)| other);
        let senders = alike.filter(|&other| dump.ranks[other].folder != rank.folder);
        // A flight recorder has let most of its notes go.
        if rank.watch.tally.unknown_pages > 0 && rank.manifest.keep_last.is_none() {
            let mut joined = with_ledgers_of(senders.map(|other| &dump.ranks[other]), rank)?;
            joined.retain(|it| {
                !alarms.iter().any(|own| own.request == it.request && own.step < it.step && is_of_state(own))
            });
            alarms.retain(|own| !is_of_state(own) || joined.iter().all(|it| it.request != own.request));
            alarms.extend(joined);
        }
        for mut alarm in alarms {
            if !rank.manifest.watch {
                name_requests(&mut alarm, rank.number(), dump, tokens);
            }
            all.push(RankAlarm { rank: rank.number(), alarm });
        }
    }
    all.sort_by_key(|it| (it.alarm.step, it.rank));
    Ok(all)
}

pub fn is_of_state(alarm: &Alarm) -> bool {
    matches!(alarm.cause, Cause::State(_))
}

fn read_ledger(rank: &Rank, watcher: &mut Watcher) -> Result<()> {
    for &number in &rank.steps {
        let step = rank.step(number)?;
        watcher.see_rows(number, &step.rows);
        for listed in step.notes.iter().filter(|listed| listed.site.name.as_str() == note::LEDGER) {
            rank.read_note(listed, |note| watcher.see_note(number, note))?;
        }
    }
    Ok(())
}

/// The objections to what `rank` has read, if it knows all that the senders wrote.
fn with_ledgers_of<'a>(senders: impl Iterator<Item = &'a Rank>, rank: &Rank) -> Result<Vec<Alarm>> {
    let mut joined = None;
    for sender in senders {
        let mut watcher = Watcher::new(sender.number());
        read_ledger(sender, &mut watcher)?;
        joined.get_or_insert_with(|| Watcher::new(rank.number())).learn_from(&watcher);
    }
    let Some(mut watcher) = joined else { return Ok(Vec::new()) };
    read_ledger(rank, &mut watcher)?;
    Ok(watcher.take_alarms())
}

/// Where no engine names requests, the recorder calls each after its first step and its row there, as in `3.0`.
fn name_requests(alarm: &mut Alarm, own_rank: u32, dump: &Dump, tokens: &Tokens) {
    let rename = |name: &mut Name, rank: u32| {
        let listed = || {
            let (step, row) = name.as_str().split_once('.')?;
            let rows = tokens.rows(dump.ranks.iter().position(|it| it.number() == rank)?, step.parse().ok()?)?;
            let token = (*rows.rows(Unit::Request).get(row.parse::<usize>().ok()?)?)?;
            Some(tokens.requests[token.request as usize].name.clone())
        };
        if let Some(listed) = listed().filter(|_| tokens.requests.iter().all(|request| request.name != *name)) {
            *name = listed;
        }
    };
    let mut first_rank = own_rank;
    if let Cause::State(objection) = &mut alarm.cause {
        if let Some(origin) = &mut objection.expected {
            rename(&mut origin.request, origin.rank);
            first_rank = origin.rank;
        }
        if let Found::Foreign { origin, .. } = &mut objection.found {
            rename(&mut origin.request, origin.rank);
        }
    }
    alarm.request.iter_mut().for_each(|name| rename(name, first_rank));
}
