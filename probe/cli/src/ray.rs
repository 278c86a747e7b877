//! A Ray cluster, reached through `precision_probe._reading.ray` in a child process. That module describes the exchange.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use probe_compare::remote::{Cluster, Job};
use serde::Deserialize;

struct Ray {
    names: Vec<String>,
    broker: Mutex<Broker>,
}

struct Broker(Child);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Nodes(Vec<String>),
    /// The number of the job whose answer is the next frame.
    Answer(usize),
    Error(String),
}

pub fn connect(address: &str, python: &OsStr) -> Result<Arc<dyn Cluster>> {
    let mut command = Command::new(python);
    command
        .args(["-m", "precision_probe._reading.ray", address, env!("CARGO_PKG_VERSION")])
        .env_remove("PROBE_DUMP_PATH");
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut broker = Broker(child.with_context(|| format!("cannot run {}", python.display()))?);
    let Reply::Nodes(names) = broker.reply()? else { anyhow::bail!("Ray listed no nodes") };
    Ok(Arc::new(Ray { names, broker: Mutex::new(broker) }))
}

fn ended() -> io::Error {
    io::Error::other("the link to Ray has ended; --ray needs `pip install 'precision-probe[ray]'`")
}

impl Broker {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let pipe = self.0.stdin.as_mut().ok_or_else(ended)?;
        pipe.write_all(&(bytes.len() as u64).to_le_bytes()).and_then(|()| pipe.write_all(bytes)).map_err(|_| ended())
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let (pipe, mut len, mut bytes) = (self.0.stdout.as_mut().ok_or_else(ended)?, [0; 8], Vec::new());
        pipe.read_exact(&mut len).map_err(|_| ended())?;
        let len = u64::from_le_bytes(len);
        if pipe.take(len).read_to_end(&mut bytes)? as u64 == len { Ok(bytes) } else { Err(ended()) }
    }

    fn reply(&mut self) -> io::Result<Reply> {
        match serde_json::from_slice(&self.receive()?)? {
            Reply::Error(message) => Err(io::Error::other(message)),
            reply => Ok(reply),
        }
    }
}

impl Drop for Broker {
    /// Waiting closes its input, on which it leaves the cluster and ends.
    fn drop(&mut self) {
        self.0.stdout.take();
        let _ = self.0.wait();
    }
}

impl Cluster for Ray {
    fn node_names(&self) -> &[String] {
        &self.names
    }

    fn run(&self, jobs: &[Job], answered: &dyn Fn(usize)) -> io::Result<Vec<Vec<u8>>> {
        let mut broker = self.broker.lock().unwrap_or_else(PoisonError::into_inner);
        broker.send(&serde_json::to_vec(&jobs.iter().map(|job| (job.label, &job.nodes)).collect::<Vec<_>>())?)?;
        jobs.iter().try_for_each(|job| broker.send(&job.message))?;
        let mut answers = vec![Vec::new(); jobs.len()];
        for _ in jobs {
            let Reply::Answer(job) = broker.reply()? else { return Err(ended()) };
            *answers.get_mut(job).ok_or_else(ended)? = broker.receive()?;
            answered(job);
        }
        Ok(answers)
    }
}
