//! Reads the ops out of a Paddle program that was exported as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use probe_core::error::Error as FileError;
use serde_json::Value;

use probe_compare::base::words::some_of;
use probe_compare::{Error, Result};

/// All the uses of one op.
#[derive(Clone, Debug, Default)]
pub struct Uses {
    pub count: usize,
    /// Of the first: its number in each block on the way in, as in `10/0`.
    pub first: String,
    pub outputs: usize,
    /// For each use, the types of its operands and results.
    pub dtypes: BTreeSet<BTreeSet<String>>,
}

pub struct Program {
    pub path: PathBuf,
    pub header: Value,
    /// By the file's own name for the op, such as `1.matmul`.
    pub ops: BTreeMap<String, Uses>,
}

/// `model` is the file, its name without the ending, or a folder that holds one program.
fn find(model: &Path) -> Result<PathBuf> {
    let with = |ending: &str| PathBuf::from(format!("{}.{ending}", model.display()));
    let files: Vec<PathBuf> = match fs::read_dir(model) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_)
            if model.is_file()
                && model.extension().is_none_or(|ending| ending != "pdmodel" && ending != "pdiparams") =>
        {
            return Ok(model.into());
        }
        Err(_) => [model.into(), with("json"), with("pdmodel"), model.with_extension("json")]
            .into_iter()
            .filter(|path| path.is_file())
            .collect(),
    };
    let is_program = |path: &&PathBuf| {
        let start = || std::io::read_to_string(std::io::Read::take(fs::File::open(path).ok()?, 64)).ok();
        path.is_file()
            && path.extension().is_some_and(|ending| ending == "json")
            && start().is_some_and(|text| text.contains("base_code"))
    };
    let programs: BTreeSet<&PathBuf> = files.iter().filter(is_program).collect();
    let refusal = |why: String| Err(Error::Request(format!("{}: {why}", model.display())));
    match Vec::from_iter(programs)[..] {
        [program] => Ok(program.clone()),
        [] if files.iter().any(|path| path.extension().is_some_and(|ending| ending == "pdmodel")) => refusal(
            "this is Paddle 2's .pdmodel format; only the .json programs that Paddle 3 exports can be checked".into(),
        ),
        [] if !model.exists() && files.is_empty() => Err(FileError::Missing { path: model.into() }.into()),
        [] => refusal("there is no exported Paddle program (a .json file) here".into()),
        ref several => {
            refusal(format!("name one of its programs: {}", some_of(several.iter().map(|path| path.display()), 4)))
        }
    }
}

pub fn read(model: &Path) -> Result<Program> {
    let path = find(model)?;
    let text = fs::read(&path).map_err(FileError::io(&path))?;
    let json: Value = serde_json::from_slice(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text))
        .map_err(|cause| FileError::damaged(&path, cause))?;
    if json["base_code"]["magic"] != "pir" || !json["program"]["regions"].is_array() {
        return Err(Error::Request(format!(
            "{}: not an exported Paddle program: it has no \"base_code\" and \"program\"",
            path.display()
        )));
    }
    let mut reader = Reader::default();
    reader.regions(&json["program"], "").map_err(|reason| FileError::damaged(&path, reason))?;
    Ok(Program { path, header: json["base_code"].clone(), ops: reader.ops })
}

#[derive(Default)]
struct Reader {
    ops: BTreeMap<String, Uses>,
    /// The element type of each value.
    dtypes: BTreeMap<i64, String>,
}

/// A parameter has its one result bare, and every other op has a list.
fn listed(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        lone => std::slice::from_ref(lone),
    }
}

impl Reader {
    /// The JSON parser's own limit bounds the depth.
    fn regions(&mut self, holder: &Value, within: &str) -> std::result::Result<(), String> {
        let blocks = listed(&holder["regions"]).iter().flat_map(|region| listed(&region["blocks"]));
        for (number, op) in blocks.flat_map(|block| listed(&block["ops"]).iter().enumerate()) {
            let position = format!("{within}{number}");
            let name = op["#"].as_str().ok_or_else(|| format!("op {position} has no name"))?;
            for result in listed(&op["O"]) {
                let dtype = result["TT"]["D"][0]["#"].as_str().and_then(|name| name.strip_prefix("0.t_"));
                self.dtypes.extend(result["%"].as_i64().zip(dtype.map(Into::into)));
            }
            if name != "p" {
                let values = listed(&op["I"]).iter().chain(listed(&op["O"]));
                let dtypes = values.filter_map(|value| self.dtypes.get(&value["%"].as_i64()?).cloned()).collect();
                let first = || Uses { first: position.clone(), outputs: listed(&op["O"]).len(), ..Uses::default() };
                let uses = self.ops.entry(name.to_owned()).or_insert_with(first);
                uses.count += 1;
                uses.dtypes.insert(dtypes);
            }
            self.regions(op, &format!("{position}/"))?;
        }
        Ok(())
    }
}
