//! Keys that a command line or the environment holds, so that none is printed or stored.

use probe_compare::Run;

const HIDDEN: &str = "<hidden>";
/// A shorter value is no key, and hiding it would garble the logs.
const SHORTEST_SECRET: usize = 4;
const SECRET_WORDS: [&str; 7] = ["key", "apikey", "token", "secret", "password", "passwd", "credentials"];

/// The variable that holds the key of this run's server.
pub fn key_variable(run: Run) -> &'static str {
    match run {
        Run::Target => "PROBE_TARGET_KEY",
        Run::Golden => "PROBE_GOLDEN_KEY",
    }
}

/// The name of a flag or of a variable, such as `--api-key` or `HF_TOKEN`.
fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let last_word = name.rsplit(['-', '_', '.']).next().unwrap_or_default();
    SECRET_WORDS.contains(&last_word)
}

#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    /// Those of the environment, and those among the words of these commands.
    pub fn gather<'a>(commands: impl IntoIterator<Item = &'a str>) -> Self {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let mut found: Vec<String> =
            variables.filter(|(name, _)| names_a_secret(name)).map(|(_, value)| value).collect();
        commands.into_iter().for_each(|command| add_from(command, &mut found));
        found.retain(|secret| secret.len() >= SHORTEST_SECRET && !secret.starts_with('$'));
        // A longer one may hold a shorter one.
        found.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(found)
    }

    pub fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text: String, secret| text.replace(secret, HIDDEN))
    }
}

fn add_from(command: &str, found: &mut Vec<String>) {
    let mut is_after_a_secret_flag = false;
    for word in shlex::split(command).unwrap_or_default() {
        // A quoted word may be a command of its own, as after `ssh` or `sh -c`.
        if word.contains(' ') && word != command {
            add_from(&word, found);
        }
        match word.split_once('=') {
            Some((name, value)) if names_a_secret(name) => found.extend(value.split(',').map(String::from)),
            // vLLM takes several keys after one flag, and llama.cpp takes them with commas.
            _ if is_after_a_secret_flag && !word.starts_with('-') => {
                found.extend(word.split(',').map(String::from));
                continue;
            }
            _ => {}
        }
        is_after_a_secret_flag = word.starts_with('-') && !word.contains('=') && names_a_secret(&word);
    }
}

#[cfg(test)]
mod tests {
    use super::Secrets;

    #[test]
    fn keys_are_hidden_and_other_values_stay() {
        let command = "HF_TOKEN=hf_abc sh -c 'vllm serve M --api-key first second --max-num-batched-tokens 8192 --admin-api-key=third'";
        let expected = "HF_TOKEN=<hidden> sh -c 'vllm serve M --api-key <hidden> <hidden> --max-num-batched-tokens 8192 --admin-api-key=<hidden>'";
        assert_eq!(Secrets::gather([command]).hide(command), expected);
    }
}
