// The parts that are told once: the verdict, a trace's chain, and the appendix.

/** @type {() => void} */
function showStory() {
  byId("command").textContent = overview.stages.length > 0 ? "diagnose" : overview.command;
  const roles = isPair() ? ["target", "golden"] : ["dump"];
  fill(byId("dumps"), overview.dumps.map((/** @type {Plain} */ dump, /** @type {number} */ at) => [roles[at], element("code", {}, dump.path)]));
  showVerdict();
  showChain();
  fill(byId("appendix"), stagesSection(), findingsSection(), faultsSection(), powerSection(), coverageSection(), settingsSection(roles));
  const keys = [["n", "next finding"], ["p", "previous"], ["/", "search"], ["t", "light or dark"]];
  fill(document.querySelector("footer"), keys.map(([key, what]) => [element("kbd", {}, key), ` ${what} · `]), `probe ${overview.version}`);
}

/** @type {() => void} */
function showVerdict() {
  const { word, summary, evidence, cautions } = overview;
  const sentence = summary.startsWith(word) ? summary.slice(word.length) : ` ${summary}`;
  const first = overview.findings[0];
  // A module may be named "0", as the step before the colon is.
  const afterStep = summary.startsWith(word) ? sentence.indexOf(": ") : 0;
  const start = first && overview.command !== "check" ? sentence.indexOf(first.text, afterStep) : -1;
  const words = start < 0 ? [sentence] : [sentence.slice(0, start), linkTo(first.at, {}, first.text), sentence.slice(start + first.text.length)];
  const rows = evidence.map((/** @type {string[]} */ [label, text], /** @type {number} */ at) => [evidence[at - 1]?.[0] === label ? "" : label, withCode(text)]);
  const redacted = overview.is_redacted && "Tensor values, prompts and token ids are left out of this report.";
  const remarks = [!first && overview.coverage, ...cautions, redacted].filter(Boolean);
  byId("verdict").dataset.tone = overview.tone;
  fill(
    byId("verdict"),
    element("h1", {}, element("span", { class: "word" }, word), words),
    rows.length > 0 && grid(null, rows),
    doubtsTable(),
    lostTable(),
    remarks.map((remark) => element("p", {}, remark)),
    first && element("p", {}, linkTo(first.at, { id: "inspect" }, "Inspect this op ↓")),
  );
}

/** What stands between backticks is to be typed. @type {(text: string) => Child[]} */
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : breakingAtSlashes(part)));

/** A path would otherwise break inside its line number. @type {(text: string) => Child[]} */
const breakingAtSlashes = (text) => text.split(/(?<=\/)/).flatMap((piece) => [piece, element("wbr")]);

/** @type {() => Child} */
function doubtsTable() {
  const row = (/** @type {Plain} */ { message, next }) => [["doubt", message], ["to settle it", withCode(next)]];
  // An inconclusive verdict has told the first doubt already.
  const rows = overview.doubts.flatMap(row).slice(overview.word === "inconclusive" ? 1 : 0);
  return rows.length > 0 && element("div", { id: "doubts" }, grid(null, rows));
}

/** @type {() => Child} */
function lostTable() {
  const row = (/** @type {Plain} */ { count, examples }) => {
    const more = count > examples.length && ` and ${(count - examples.length).toLocaleString("en")} more`;
    return ["lost", [examples.map((/** @type {Link} */ { at, text }, /** @type {number} */ place) => [place > 0 && ", ", linkTo(at, {}, text)]), more]];
  };
  const rows = overview.omissions.filter((/** @type {Plain} */ omission) => omission.is_lost).map(row);
  return rows.length > 0 && element("div", { id: "lost" }, grid(null, rows));
}

/** @type {() => Child} */
function faultsSection() {
  const item = (/** @type {Link} */ { at, text }) => element("li", {}, linkTo(at, {}, text));
  return overview.faults.length > 0 && section("faults", "Every fault, the worst first", element("ol", {}, overview.faults.map(item)));
}

/** @type {() => Child} */
function powerSection() {
  if (!overview.power) return null;
  const { typical, weakest, at } = overview.power;
  const rows = [["in a typical op", typical], ["at the weakest place", [weakest, at && [", in ", linkTo(at.at, {}, at.text)]]]];
  return section("power", "How sharp the comparison was", element("p", {}, "An op would have been caught if it were this far off in every row:"), grid(null, rows));
}

/** @type {() => void} */
function showChain() {
  const { chain } = overview;
  const station = (/** @type {Plain} */ hop, /** @type {number} */ at) => {
    const role = at === 0 ? (overview.word === "traced" ? "written here" : "first seen here") : hop.reinterpreted && "read as another type";
    const arrow = hop.link && element("span", { class: `arrow ${hop.link === "equal bits only" ? "weak" : ""}` }, hop.link);
    const lines = [element("small", {}, role && element("b", {}, `${role} · `), hop.when), element("strong", {}, hop.place), element("code", {}, hop.value)];
    const file = element("small", { title: hop.source }, hop.source.split("/").pop());
    return element("li", {}, arrow, linkTo(hop.at, { class: `station ${role ? "key" : ""}` }, lines, file));
  };
  byId("chain").hidden = chain.length === 0;
  // What reaches other ranks branches off at a collective, and the path goes on from there on its own rank.
  const isBranch = (/** @type {Plain} */ hop) => hop.link === "across ranks";
  const [own, others] = [chain.filter((/** @type {Plain} */ hop) => !isBranch(hop)), chain.filter(isBranch)];
  const fork = chain[chain.findIndex(isBranch) - 1];
  const branches = fork && [
    element("p", { class: "quiet" }, `From ${fork.place} it also reaches other ranks:`),
    element("ol", { id: "branches" }, others.map((/** @type {Plain} */ hop) => station({ ...hop, link: null }, 1))),
  ];
  fill(byId("chain"), element("h2", {}, "Where the value came from"), element("ol", {}, own.map(station)), branches);
}

/** @type {(id: string, title: Child, ...children: Child[]) => HTMLElement} */
const section = (id, title, ...children) => element("section", { id }, element("h2", {}, title), children);

/** @type {() => Child} */
function findingsSection() {
  const item = (/** @type {Link} */ { at, text }) => element("li", {}, linkTo(at, {}, text));
  return overview.command === "check" && overview.findings.length > 1 && section("findings", "All findings", element("ol", {}, overview.findings.map(item)));
}

/** @type {() => Child} */
function coverageSection() {
  const omission = (/** @type {Plain} */ { reason, count, examples }) =>
    [count.toLocaleString("en"), reason, examples.map((/** @type {Link} */ { at, text }) => linkTo(at, {}, text))];
  const table = overview.omissions.length > 0 && grid(["tensors", "why", "such as"], overview.omissions.map(omission));
  const notes = overview.notes.map((/** @type {string} */ note) => element("p", {}, withCode(note)));
  const leftOut = overview.left_out && element("p", { id: "left-out" }, `${overview.left_out} For the rest, `, withCode(viewAdvice()));
  const parts = present([overview.coverage && element("p", {}, overview.coverage), table && element("p", {}, table), notes, leftOut]);
  return parts.length > 0 && section("coverage", isPair() ? "What was compared, and what was not" : "Notes", parts);
}

/** @type {() => Child} */
function stagesSection() {
  const line = (/** @type {Plain} */ { is_command, text }) => (is_command ? element("pre", {}, text) : element("p", {}, withCode(text)));
  const stage = (/** @type {[string, Plain[]]} */ [title, entries]) => element("li", {}, element("h3", {}, `${title} `, quiet(`from ${entries[0].seconds} s`)), entries.map(line));
  return overview.stages.length > 0 && section("stages", "What the diagnosis did", element("ol", {}, overview.stages.map(stage)));
}

/** Those that differ come first. @type {(roles: string[]) => Child} */
function settingsSection(roles) {
  /** @type {Plain[]} */
  const dumps = overview.dumps;
  const differing = overview.settings.map((/** @type {Plain} */ { name, target, golden }) => [name, target ?? "unset", golden ?? "unset"]);
  const names = new Set(dumps.flatMap((dump) => Object.keys(dump.settings)));
  differing.forEach((/** @type {string[]} */ [name]) => names.delete(name));
  const others = [...names].map((name) => [name, ...dumps.map((dump) => (Object.hasOwn(dump.settings, name) ? dump.settings[name] : "unset"))]);
  if (dumps.length > 0) others.push(["recorded", ...dumps.map((dump) => dump.holds)]);
  if (differing.length + others.length === 0) return null;
  // A replay is meant to run otherwise, and some settings say only how a run was recorded.
  const isAlike = (/** @type {string[]} */ [, ...values]) => values.every((value) => value === values[0]);
  const [alike, expected] = [others.filter(isAlike), others.filter((row) => !isAlike(row))];
  const table = (/** @type {string} */ title, /** @type {string[][]} */ rows, /** @type {string} */ kind) =>
    rows.length > 0 && element("div", { class: kind }, grid([title, ...roles], rows));
  if (!isPair()) return section("settings", "Versions and settings", table("", others, ""));
  return section(
    "settings",
    "Versions and settings",
    table(`${differing.length} ${differing.length === 1 ? "differs" : "differ"}`, differing, "differs"),
    table("not compared", expected, ""),
    alike.length > 0 && element("details", {}, element("summary", {}, `${alike.length} the same in both`), grid(null, alike.map((row) => row.slice(0, 2)))),
  );
}
