//! Finds which node holds which rank of a dump.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use probe_core::dump::{Dump, Ending, Mesh, Rank, StatedRole, Watch, WeightUpdate};
use probe_core::error::{Error, Result};
use probe_core::format::manifest::Manifest;
use probe_core::format::record::{Gap, Table, Weight};
use probe_core::value::Name;
use serde::{Deserialize, Serialize};

use super::{Cluster, Question, Remote, decode, job, run};
use crate::import;

/// All of a rank but its steps and payloads.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    folder: PathBuf,
    /// As JSON.
    manifest: String,
    steps: Vec<u64>,
    weights: Vec<Weight>,
    updates: Vec<WeightUpdate>,
    watch: Watch,
    tables: Vec<Table>,
    class_roles: BTreeMap<Name, StatedRole>,
    mesh: Option<Mesh>,
    gaps: Vec<Gap>,
    ending: Ending,
}

impl Header {
    pub fn of(
        Rank { folder, manifest, steps, weights, updates, watch, tables, class_roles, mesh, gaps, ending, .. }: Rank,
    ) -> Result<Self> {
        let manifest = serde_json::to_string(&manifest).map_err(|cause| Error::refused(&folder, cause))?;
        Ok(Self { folder, manifest, steps, weights, updates, watch, tables, class_roles, mesh, gaps, ending })
    }
}

/// The ranks that any node has at this path: on its own disk, or on a file system that they share.
pub fn open(cluster: &Arc<dyn Cluster>, path: &Path) -> Result<Dump> {
    let (names, whole_path) = (cluster.node_names(), std::path::absolute(path).map_err(Error::io(path))?);
    let message = (Vec::new(), Question::Ranks(whole_path.clone()));
    let jobs = (0..names.len()).map(|node| job(vec![node], &message)).collect::<Result<Vec<_>>>()?;
    let mut found = BTreeMap::<u32, (Header, Manifest, Vec<usize>)>::new();
    for (node, answer) in run(&**cluster, &jobs, &|_| ())?.iter().enumerate() {
        let on_node = |error| Error::Remote(format!("on {}, {error}", names[node]));
        for header in decode::<Vec<Header>>(answer).map_err(on_node)?.0 {
            let manifest: Manifest =
                serde_json::from_str(&header.manifest).map_err(|cause| Error::damaged(&header.folder, cause))?;
            let (number, steps, ending) = (manifest.rank, header.steps.clone(), header.ending.clone());
            let folder = header.folder.clone();
            let (first, known, nodes) = found.entry(number).or_insert((header, manifest.clone(), Vec::new()));
            // Any holder may get any job, so a stale copy or an export of the same run must not pass for the rank.
            if (&*known, &first.steps, &first.ending, &first.folder) != (&manifest, &steps, &ending, &folder) {
                let (one, other) = (&names[nodes[0]], &names[node]);
                let reason = format!("{one} and {other} differ in what they have of rank {number}");
                return Err(Error::MixedRuns { path: whole_path, reason });
            }
            nodes.push(node);
        }
    }
    if found.is_empty() {
        return Err(Error::Remote(format!("{}: no node has a dump there", whole_path.display())));
    }
    let rank = |(header, manifest, nodes): (Header, Manifest, _)| {
        let Header { folder, steps, weights, updates, watch, tables, class_roles, mesh, gaps, ending, .. } = header;
        let is_imported = manifest.settings.contains_key(import::ORIGIN);
        let source = Remote {
            cluster: cluster.clone(),
            whereabouts: (if is_imported { &whole_path } else { &folder }.clone(), manifest.rank),
            nodes,
            steps_of_blobs: is_imported.then(Default::default),
            short_files: Default::default(),
        };
        Rank {
            folder,
            manifest,
            steps,
            weights,
            updates,
            watch,
            tables,
            class_roles,
            mesh,
            gaps,
            ending,
            source: Arc::new(source),
        }
    };
    let ranks = found.into_values().map(rank).collect();
    Ok(Dump { path: whole_path, ranks })
}
