//! What `--target` and `--golden` name: an address, a dump or a command.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use probe_compare::base::words::shell_word;

use crate::launch;

/// The words that start a server, and the port that it takes unless it is told another.
const SERVERS: [(&[&str], u16); 5] = [
    (&["vllm", "serve"], 8000),
    (&["vllm.entrypoints.openai.api_server"], 8000),
    (&["sglang", "serve"], 30000),
    (&["sglang.launch_server"], 30000),
    (&["llama-server"], 8080),
];
const KEY_VARIABLES: [&str; 2] = ["VLLM_API_KEY", "LLAMA_API_KEY"];
const OPERATORS: [char; 7] = ['|', ';', '&', '<', '>', '#', '\n'];

#[derive(Clone, Debug)]
pub enum Side {
    /// `dump` is where it records, if it runs under `probe run --off`.
    Address {
        url: String,
        dump: Option<PathBuf>,
    },
    Server(ServerCommand),
    Program(String),
    Dump(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServerCommand {
    /// For a shell.
    pub line: String,
    pub host: String,
    pub port: u16,
    pub key: Option<String>,
}

impl Side {
    /// With a `port`, any command is taken for a server.
    pub fn parse(text: &str, port: Option<u16>) -> Result<Self> {
        let text = text.trim();
        if let Some(rest) = text.strip_prefix("http://").or(text.strip_prefix("https://")) {
            ensure!(
                !rest.contains(['@', '?']),
                "an address may not hold a user, a password or a query; `probe diagnose --help` says where a key goes"
            );
            return Ok(Self::Address { url: text.trim_end_matches('/').into(), dump: None });
        } else if Path::new(text).exists() && (Path::new(text).is_dir() || !is_a_program(text)) {
            return Ok(Self::Dump(text.into()));
        }
        let words = shlex::split(text).context("a quote in the command is not closed")?;
        match &words[..] {
            [] => bail!("it is empty; give a command, a server's address or a dump"),
            [only] if only.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
                bail!("{only}: an address begins with http:// or https://")
            }
            [only] if !is_a_program(only) => bail!("{only}: there is no such dump or program"),
            _ => {}
        }
        ensure!(
            !words.windows(2).any(|pair| last_part(&pair[0]) == "probe" && pair[1] == "run"),
            "give the command without `probe run`, which is added"
        );
        Ok(ServerCommand::parse(text, &words, port)?.map_or_else(|| Self::Program(text.into()), Self::Server))
    }

    pub fn is_server(&self) -> bool {
        matches!(self, Self::Address { .. } | Self::Server(_))
    }

    /// Whether it can be recorded again with other options.
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Server(_) | Self::Program(_))
    }
}

/// Some disks mark every file as executable, and a file of tensors has an extension that no script has.
fn is_a_program(word: &str) -> bool {
    let holds_tensors = [".safetensors", ".npy", ".npz", ".pt", ".gguf"].iter().any(|ending| word.ends_with(ending));
    !holds_tensors && (word.contains(['$', '~']) || launch::program_named(word.as_ref()).is_some())
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The last value of `NAME value` or `NAME=value`. The shell would put in a variable's value, and so does this.
fn value_of(words: &[String], name: &str) -> Option<String> {
    let value = (0..words.len()).rev().find_map(|at| match words[at].strip_prefix(name)? {
        "" => words.get(at + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })?;
    match value.strip_prefix('$') {
        Some(variable) => std::env::var(variable.trim_matches(['{', '}'])).ok(),
        None => Some(value.into()),
    }
}

impl ServerCommand {
    fn parse(text: &str, words: &[String], given_port: Option<u16>) -> Result<Option<Self>> {
        let known = SERVERS.iter().find_map(|&(start, port)| {
            let is_start = |found: &[String]| found.iter().map(|word| last_part(word)).eq(start.iter().copied());
            Some((words.windows(start.len()).position(is_start)?, port))
        });
        let own_port = value_of(words, "--port")
            .map(|port| port.parse().with_context(|| format!("{port:?} is no port")))
            .transpose()?;
        let (mut line, mut port, host) = (text.to_owned(), given_port.or(own_port), value_of(words, "--host"));
        // A container or another machine has addresses of its own.
        let is_here =
            !words.iter().any(|word| ["docker", "podman", "ssh", "kubectl", "srun"].contains(&last_part(word)));
        let can_add_flags = |start: usize| {
            is_here
                && !words[start..]
                    .iter()
                    .any(|word| word.starts_with(OPERATORS) || word.ends_with(OPERATORS) || word.starts_with("2>"))
        };
        if known.is_some_and(|(start, _)| can_add_flags(start)) {
            // vLLM would otherwise listen on every interface.
            if host.is_none() {
                line += " --host 127.0.0.1";
            }
            if own_port.is_none() && value_of(words, "--config").is_none() {
                line += &format!(" --port {}", port.insert(given_port.map_or_else(free_port, Ok)?));
            }
        }
        let Some(port) = port.or(known.map(|(_, port)| port)) else { return Ok(None) };
        let host = host.filter(|host| !["0.0.0.0", "::", ""].contains(&host.as_str())).unwrap_or("127.0.0.1".into());
        let of_variable = |name: &&str| value_of(words, name).or(std::env::var(name).ok().filter(|_| known.is_some()));
        let key = value_of(words, "--api-key").or_else(|| KEY_VARIABLES.iter().find_map(of_variable));
        Ok(Some(Self { line, host, port, key: key.map(|keys| keys.split(',').next().unwrap_or_default().into()) }))
    }

    pub fn url(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("http://[{host}]:{port}") } else { format!("http://{host}:{port}") }
    }
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("there is no free port on loopback")?.local_addr()?.port())
}

/// As it must be typed after `probe run … --`.
pub fn after_the_dashes(line: &str) -> String {
    let sets_a_variable = line.split(' ').next().is_some_and(|word| word.contains('='));
    match (line.contains(OPERATORS), sets_a_variable) {
        (true, _) => format!("sh -c {}", shell_word(line)),
        (false, true) => format!("env {line}"),
        (false, false) => line.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(text: &str) -> ServerCommand {
        let Ok(Side::Server(command)) = Side::parse(text, None) else { panic!("{text} is no server") };
        command
    }

    #[test]
    fn a_known_server_is_kept_on_loopback_unless_it_names_a_host() {
        let found = server("X=1 /opt/bin/vllm serve M --api-key k");
        assert_eq!(found.line, format!("X=1 /opt/bin/vllm serve M --api-key k --host 127.0.0.1 --port {}", found.port));
        assert_eq!(found.key.as_deref(), Some("k"));
        let named = "python -m sglang.launch_server --host 0.0.0.0 --port=7";
        assert_eq!((server(named).line, server(named).url()), (named.into(), "http://127.0.0.1:7".into()));
    }

    #[test]
    fn no_flag_is_added_where_it_would_reach_another_program() {
        for text in ["vllm serve M 2>&1 | tee log", "docker run -p 8000:8000 image vllm serve M"] {
            assert_eq!((server(text).line, server(text).port), (text.into(), 8000));
        }
    }

    #[test]
    fn a_command_with_no_port_is_a_program() {
        assert!(matches!(Side::parse("python port.py", None), Ok(Side::Program(_))));
        assert!(matches!(Side::parse("python port.py", Some(9)), Ok(Side::Server(_))));
    }
}
