//! The first two stages, for servers: their settings, and their answers to the same prompts.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use probe_answers::asking::{self, Answers, NEW_TOKENS};
use probe_answers::inputs::Tokenized;
use probe_answers::prompts::{Group, Input, own};
use probe_answers::server::Settings;
use probe_answers::verdict::Judgement;
use probe_compare::base::precision::Precision;
use probe_compare::base::words::{counted, sentence};
use probe_compare::report::diagnosis::Stage;
use probe_compare::report::{SettingDifference, settings_sentence};
use probe_compare::semantics::runs;
use probe_compare::{Both, Run};
use probe_core::dump::Dump;

use super::journal::typed;
use super::recording::{Batch, Work};
use super::side::Side;
use super::{Diagnosis, words};
use crate::terminal::with_progress_of;

/// A server may take its context for the prompt and the answer, or want a token to spare.
const ROOM_FOR_THE_ANSWER: usize = NEW_TOKENS + 8;
/// Few models take less, and a server that does says so.
const CONTEXT_IF_UNKNOWN: usize = 2048;
/// Two models that differ in one of these are not the same model.
const SHAPE: [&str; 2] = ["config.hidden_size", "config.num_hidden_layers"];

/// What both servers can be asked.
#[derive(Clone, Copy, PartialEq)]
struct Terms {
    by_tokens: bool,
    longest: Option<usize>,
}

/// What is known of a server once it is up.
#[derive(Clone)]
pub struct Facts {
    pub settings: Settings,
    url: String,
    terms: Terms,
    precision: Option<Precision>,
    /// Its dump as it was before the first step, if it can be recorded.
    pub dump: Option<Dump>,
}

pub struct Asked {
    /// `None` if the diagnosis was to stop at the settings.
    pub judgement: Option<Judgement>,
    pub facts: Both<Facts>,
    pub settings: Vec<SettingDifference>,
    pub work: Work,
}

impl Terms {
    fn shared_with(self, other: Self) -> Self {
        Self {
            by_tokens: self.by_tokens && other.by_tokens,
            longest: self.longest.into_iter().chain(other.longest).min(),
        }
    }
}

impl Diagnosis {
    fn facts_of(&mut self, run: Run) -> Result<Facts> {
        let served = self.serve(run, &[])?;
        let (server, dump) =
            (&served.server, served.dump.as_ref().and_then(|dump| Dump::open_even_if_empty(dump).ok()));
        let of_dump = dump.iter().flat_map(|dump| {
            [
                runs::coarsest_weight(&dump.ranks[0]),
                runs::cache_precision(&dump.ranks[0]),
                runs::product_precision(&dump.ranks[0]),
            ]
        });
        let longest = server.context().map(|context| context.saturating_sub(ROOM_FOR_THE_ANSWER));
        Ok(Facts {
            settings: server.settings.clone(),
            url: server.address(),
            terms: Terms { by_tokens: server.takes_tokens(), longest },
            precision: of_dump.flatten().max().or(server.precision()),
            dump,
        })
    }

    fn groups(&self, terms: Terms) -> Result<Vec<Group>> {
        let Some(groups) = self.prompts.clone() else {
            let longest = terms.longest.unwrap_or(CONTEXT_IF_UNKNOWN - ROOM_FOR_THE_ANSWER);
            return Ok(own::groups(self.options.longest.min(longest), terms.by_tokens));
        };
        if !terms.by_tokens && groups.iter().flat_map(|it| &it.prompts).any(|it| matches!(it.input, Input::Tokens(_))) {
            bail!("the prompts are token ids, and a server has only the plain OpenAI API; give them as text");
        }
        Ok(groups)
    }

    fn lead(&mut self, run: Run, groups: &[Group], terms: Terms) -> Result<Answers> {
        let (server, longest) = (self.serve(run, &[])?.server, terms.longest.unwrap_or(usize::MAX));
        let led = with_progress_of("asking", "prompts", |progress| {
            asking::lead(&server, groups, terms.by_tokens, longest, progress)
        });
        let led = self.with_log(run, led)?;
        self.journal.say(&sentence(&format!("{run} has answered {}", counted(led.all().count(), "prompt"))));
        Ok(led)
    }

    /// With no golden side, the answers only say what is to be recorded.
    pub(super) fn ask_the_target_alone(&mut self) -> Result<(Facts, Work)> {
        self.journal.begin(Stage::Settings);
        let facts = self.facts_of(Run::Target)?;
        if facts.dump.is_none() || self.options.until < Stage::Place {
            return Ok((facts, Work::default()));
        }
        self.journal.begin(Stage::Answers);
        let mut groups = self.groups(facts.terms)?;
        let given = groups.len();
        groups.retain(|group| group.is_always_recorded);
        if self.prompts.is_some() && groups.len() < given {
            self.cautions
                .push("With no golden run to show the worst prompt, only the first few were looked at.".into());
        }
        let led = self.lead(Run::Target, &groups, facts.terms)?;
        self.cautions.extend(led.left_out.iter().map(|clause| sentence(clause)));
        Ok((facts, work_of(&led, None)))
    }

    pub(super) fn ask_both(&mut self) -> Result<Asked> {
        self.journal.begin(Stage::Settings);
        let mut terms = Terms { by_tokens: true, longest: None };
        // A target that is up already can be met before the golden server is put to work.
        let target_is_up = matches!(self.side(Run::Target), Side::Address { .. });
        let wants_answers = self.options.until > Stage::Settings;
        loop {
            let golden = self.facts_of(Run::Golden)?;
            terms = terms.shared_with(golden.terms);
            if target_is_up {
                terms = terms.shared_with(self.facts_of(Run::Target)?.terms);
            }
            let (groups, server) = (self.groups(terms)?, self.serve(Run::Golden, &[])?.server);
            let tokenized = terms.by_tokens.then(|| Tokenized::by(&server, &groups)).transpose();
            let tokenized = self.with_log(Run::Golden, tokenized)?;
            let led = (wants_answers && !target_is_up).then(|| self.lead(Run::Golden, &groups, terms)).transpose()?;

            let facts = Both::new(self.facts_of(Run::Target)?, golden);
            let shared = terms.shared_with(facts.target.terms);
            let is_too_long =
                |led: &Answers| led.all().any(|it| shared.longest.is_some_and(|longest| it.prompt_tokens > longest));
            if shared.by_tokens != terms.by_tokens
                || (shared.longest != terms.longest && led.as_ref().is_some_and(is_too_long))
            {
                self.journal.say("The target cannot be asked the same, so the golden run is asked again.");
                terms = shared;
                continue;
            }
            let mut asked = self.compare_settings(facts)?;
            let target = self.serve(Run::Target, &[])?.server;
            let other_tokens =
                tokenized.map(|it| it.first_difference(&target, self.options.reports.redact)).transpose();
            if let Some(finding) = self.with_log(Run::Target, other_tokens)?.flatten() {
                asked.judgement = Some(finding.into());
            } else if wants_answers {
                self.journal.begin(Stage::Answers);
                self.journal.command(&typed(&self.asking_words(asked.facts.as_ref())));
                let led = led.map_or_else(|| self.lead(Run::Golden, &groups, terms), Ok)?;
                self.compare_answers(&led, &mut asked)?;
            }
            return Ok(asked);
        }
    }

    fn asking_words(&self, facts: Both<&Facts>) -> Vec<String> {
        let mut words =
            words(["diagnose", "--target", &facts.target.url, "--golden", &facts.golden.url, "--until", "answers"]);
        words.extend(self.options.prompts.iter().map(|path| format!("--prompts={}", path.display())));
        words
    }

    fn compare_settings(&mut self, facts: Both<Facts>) -> Result<Asked> {
        let mut all = facts.as_ref().map(|facts| facts.settings.clone());
        let in_both: BTreeSet<String> =
            all.target.keys().filter(|name| all.golden.contains_key(*name)).cloned().collect();
        let of_dumps = facts.as_ref().map(|facts| facts.dump.as_ref()).complete().map(runs::comparable_settings);
        for run in Run::BOTH {
            all[run].retain(|name, _| in_both.contains(name));
            all[run].extend(of_dumps.iter().flat_map(|settings| settings[run].clone()));
        }
        let settings = SettingDifference::between(all.as_ref());
        let is_of_the_shape =
            |it: &&SettingDifference| SHAPE.contains(&it.name.as_str()) && it.target.is_some() && it.golden.is_some();
        if let Some(other) = settings.iter().find(is_of_the_shape) {
            bail!("the target serves another model than the golden server: {other}");
        }
        self.journal.say(&settings_sentence(&settings).unwrap_or("No setting that both servers tell differs.".into()));
        Ok(Asked { judgement: None, facts, settings, work: Work::default() })
    }

    fn compare_answers(&mut self, golden: &Answers, asked: &mut Asked) -> Result<()> {
        let server = self.serve(Run::Target, &[])?.server;
        let target = with_progress_of("asking", "prompts", |progress| asking::follow(&server, golden, progress));
        let target = self.with_log(Run::Target, target)?;
        let coarsest = asked.facts.as_ref().map(|facts| facts.precision.unwrap_or(Precision::Bf16)).into_iter().max();
        let precision = self.options.precision.or(coarsest);
        let judgement = Judgement::new(Both::new(&target, golden), precision, self.options.reports.redact)?;
        self.journal.say(&judgement.summary);
        self.cautions.extend(golden.left_out.iter().map(|clause| sentence(clause)));
        asked.work = work_of(&target, Some(&judgement));
        asked.judgement = Some(judgement);
        Ok(())
    }
}

/// The chosen prompt with those that it shares a cache with; and the usual ones too, unless the answers diverge.
fn work_of(answers: &Answers, judgement: Option<&Judgement>) -> Work {
    let chosen = judgement.and_then(|it| it.chosen.as_ref());
    let has_a_finding = judgement.is_some_and(|it| it.cause.is_some());
    let mut work = Work::default();
    for group in &answers.groups {
        let place = group.answers.iter().position(|answer| Some(&answer.prompt.name) == chosen);
        let count = match place {
            _ if group.is_always_recorded && !has_a_finding => group.answers.len(),
            Some(_) if group.is_at_once => group.answers.len(),
            Some(place) => place + 1,
            None => continue,
        };
        let answers = &group.answers[..count];
        work.names.extend(answers.iter().map(|answer| answer.prompt.name.clone()));
        let requests = answers.iter().map(|answer| answer.requests[0].clone()).collect();
        // A fork ends the comparison of a request, and the chosen prompt may be furthest off after its fork.
        let after_forks = place.map(|place| answers[place].requests[1..].to_vec()).unwrap_or_default();
        work.batches.push(Batch { requests, is_at_once: group.is_at_once, afterwards: after_forks });
    }
    work
}
