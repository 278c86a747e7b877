//! The golden server writes a text for each prompt, and the target is led along the same text.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, anyhow};

use crate::completion::{Choice, Completion, Label, Request};
use crate::gaps;
use crate::http::Failure;
use crate::prompts::{Group, Input, Prompt};
use crate::server::Server;

pub const NEW_TOKENS: usize = 16;
/// Every request's id begins so.
pub const ID_PREFIX: &str = "probe-";
/// After a fork the target is asked again from the golden token on, which may cost it a whole prefill.
const MOST_REQUESTS_A_PROMPT: usize = 3;
/// A server's own rounding is seen by asking again for these tokens of its first few answers.
const ASKED_AGAIN: [usize; 3] = [3, 7, 11];
const ANSWERS_ASKED_AGAIN: usize = 4;

/// It is told how many prompts are done, and how many there are.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

/// What one server made of one prompt.
#[derive(Clone, Debug)]
pub struct Answer {
    pub prompt: Prompt,
    /// The first is for the prompt, and each further one goes on after a fork.
    pub requests: Vec<Request>,
    pub prompt_tokens: usize,
    /// Each follows the same tokens as the golden server's choice of that index does.
    pub choices: Vec<Choice>,
}

#[derive(Clone, Debug)]
pub struct AnsweredGroup {
    pub answers: Vec<Answer>,
    pub is_at_once: bool,
    pub is_always_recorded: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Answers {
    pub groups: Vec<AnsweredGroup>,
    /// How far its log-probabilities move when a token is prefilled and not decoded.
    pub own_rounding: Option<f64>,
    pub has_float32_activations: bool,
    /// Clauses on the prompts that were not sent.
    pub left_out: Vec<String>,
}

impl Answers {
    fn of(server: &Server) -> Self {
        Self { has_float32_activations: server.has_float32_activations(), ..Self::default() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Answer> {
        self.groups.iter().flat_map(|group| &group.answers)
    }
}

/// A salt that no earlier request has had.
pub fn new_salt() -> String {
    format!("{:08x}", RandomState::new().hash_one(0) as u32)
}

pub fn id_of(salt: &str, index: usize) -> String {
    format!("{ID_PREFIX}{salt}-{index}")
}

/// Sends the requests of one group. `first_index` numbers them, since SGLang wants each id once.
pub fn send(
    server: &Server,
    requests: &[Request],
    is_at_once: bool,
    salt: &str,
    first_index: usize,
) -> Result<Vec<Completion>> {
    let complete = |(index, request)| server.complete(request, Label { salt, id: &id_of(salt, first_index + index) });
    if !is_at_once {
        return requests.iter().enumerate().map(complete).collect();
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = requests.iter().enumerate().map(|it| scope.spawn(move || complete(it))).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a request's thread has failed"))?).collect()
    })
}

/// A server refuses messages if its model has no chat template.
pub(crate) fn is_refused_chat(prompt: &Prompt, error: &anyhow::Error) -> bool {
    let is_refusal = matches!(error.downcast_ref(), Some(Failure::Refused { status: 400 | 404 | 422 | 500 | 501, .. }));
    is_refusal && matches!(prompt.input, Input::Chat(_))
}

/// The server takes its own tokens. With `by_tokens` it is sent ids, and no prompt that is longer than `longest`.
pub fn lead(
    server: &Server,
    groups: &[Group],
    by_tokens: bool,
    longest: usize,
    progress: Progress<'_>,
) -> Result<Answers> {
    let mut led = Answers::of(server);
    for (done, group) in groups.iter().enumerate() {
        progress(done, groups.len());
        let answered = unanswered(server, group, by_tokens, longest, &mut led.left_out).and_then(|mut answers| {
            let requests: Vec<_> = answers.iter().map(|answer| answer.requests[0].clone()).collect();
            for (answer, completion) in
                answers.iter_mut().zip(send(server, &requests, group.is_at_once, &new_salt(), 0)?)
            {
                (answer.prompt_tokens, answer.choices) = (completion.prompt_tokens, completion.choices);
            }
            Ok(answers)
        });
        match answered {
            Ok(answers) if answers.is_empty() => {}
            Ok(answers) => led.groups.push(AnsweredGroup {
                answers,
                is_at_once: group.is_at_once,
                is_always_recorded: group.is_always_recorded,
            }),
            Err(error) if is_refused_chat(&group.prompts[0], &error) => {
                led.left_out.push(format!("the prompt {:?} was left out, because {error}", group.prompts[0].name));
            }
            Err(error) => return Err(error),
        }
    }
    led.own_rounding = own_rounding(server, &led)?;
    Ok(led)
}

fn unanswered(
    server: &Server,
    group: &Group,
    by_tokens: bool,
    longest: usize,
    left_out: &mut Vec<String>,
) -> Result<Vec<Answer>> {
    let mut answers = Vec::new();
    for prompt in &group.prompts {
        let own_tokens = by_tokens.then(|| server.tokenize(&prompt.input)).transpose()?;
        let sent = own_tokens.as_ref().map(|tokens| &tokens[..tokens.len().min(prompt.length.unwrap_or(usize::MAX))]);
        if let Some(sent) = sent.filter(|sent| sent.len() > longest) {
            left_out.push(format!(
                "the prompt {:?} was left out, because it has {} tokens and a server takes {longest}",
                prompt.name,
                sent.len()
            ));
            continue;
        }
        let input = sent.map_or(prompt.input.clone(), |sent| Input::Tokens(sent.to_vec()));
        let request = Request { input, new_tokens: NEW_TOKENS, reuses_cache: !answers.is_empty() && !group.is_at_once };
        answers.push(Answer { prompt: prompt.clone(), requests: vec![request], prompt_tokens: 0, choices: Vec::new() });
    }
    Ok(answers)
}

/// The answers come in the order of the golden ones.
pub fn follow(server: &Server, golden: &Answers, progress: Progress<'_>) -> Result<Answers> {
    let mut followed = Answers::of(server);
    for (done, group) in golden.groups.iter().enumerate() {
        progress(done, golden.groups.len());
        let (salt, mut answers) = (new_salt(), Vec::new());
        let requests: Vec<_> = group.answers.iter().map(|answer| answer.requests[0].clone()).collect();
        let completions = send(server, &requests, group.is_at_once, &salt, 0)?;
        let mut sent = requests.len();
        for (golden, completion) in group.answers.iter().zip(completions) {
            let mut answer = Answer { prompt_tokens: completion.prompt_tokens, choices: Vec::new(), ..golden.clone() };
            take_up_to_the_fork(&mut answer.choices, completion, &golden.choices);
            while let Some(request) = after_the_fork(&answer, golden) {
                let completion = server.complete(&request, Label { salt: &salt, id: &id_of(&salt, sent) })?;
                sent += 1;
                answer.requests.push(request);
                take_up_to_the_fork(&mut answer.choices, completion, &golden.choices);
            }
            answers.push(answer);
        }
        followed.groups.push(AnsweredGroup { answers, ..*group });
    }
    followed.own_rounding = own_rounding(server, golden)?;
    Ok(followed)
}

/// The choice at which the runs fork still follows the same text.
fn take_up_to_the_fork(choices: &mut Vec<Choice>, completion: Completion, golden: &[Choice]) {
    for (choice, golden) in completion.choices.into_iter().zip(&golden[choices.len()..]) {
        let is_fork = choice.taken != golden.taken;
        choices.push(choice);
        if is_fork {
            break;
        }
    }
}

fn after_the_fork(answer: &Answer, golden: &Answer) -> Option<Request> {
    let (done, wanted) = (answer.choices.len(), golden.choices.len());
    if done == 0
        || done == wanted
        || answer.requests.len() == MOST_REQUESTS_A_PROMPT
        || answer.choices[done - 1].has_nan()
    {
        return None;
    }
    Some(Request { input: continued(golden, done)?, new_tokens: wanted - done, reuses_cache: true })
}

/// The prompt and the first tokens of its answer. Text cannot be continued, since it might be split in another way.
fn continued(answer: &Answer, tokens: usize) -> Option<Input> {
    let Input::Tokens(prompt) = &answer.requests[0].input else { return None };
    let taken = answer.choices[..tokens].iter().map(|choice| choice.taken.id);
    prompt.iter().copied().map(Some).chain(taken).collect::<Option<_>>().map(Input::Tokens)
}

/// Each token is once the end of a prompt, and once decoded after the token before it. Those go through other kernels.
fn own_rounding(server: &Server, texts: &Answers) -> Result<Option<f64>> {
    let mut errors = Vec::new();
    for answer in texts.all().take(ANSWERS_ASKED_AGAIN) {
        for index in ASKED_AGAIN.into_iter().filter(|&index| index < answer.choices.len()) {
            let Some((before, at)) = continued(answer, index - 1).zip(continued(answer, index)) else { continue };
            let ask = |input, new_tokens| {
                let request = Request { input, new_tokens, reuses_cache: false };
                anyhow::Ok(send(server, &[request], false, &new_salt(), 0)?.remove(0).choices)
            };
            if let ([first, decoded], [prefilled]) = (&ask(before, 2)?[..], &ask(at, 1)?[..])
                && first.taken == answer.choices[index - 1].taken
            {
                errors.extend(gaps::error(decoded, prefilled));
            }
        }
    }
    // Kernels that give the same bits on both paths tell nothing of their rounding.
    Ok(gaps::median(errors).filter(|error| error.is_normal()))
}
