// The parts that are told once: the verdict, a trace's chain, and the appendix.

const NOTES_UP_TOP = 2;

/** @type {() => void} */
function showStory() {
  byId("command").textContent = overview.command;
  const roles = isPair() ? ["target", "golden"] : ["dump"];
  fill(byId("dumps"), overview.dumps.map((/** @type {Plain} */ dump, /** @type {number} */ at) => [roles[at], element("code", {}, dump.path)]));
  showVerdict();
  showChain();
  fill(byId("appendix"), findingsSection(), coverageSection(), settingsSection(roles));
  const keys = [["n", "next finding"], ["p", "previous"], ["/", "search"], ["t", "light or dark"]];
  fill(document.querySelector("footer"), keys.map(([key, what]) => [element("kbd", {}, key), ` ${what} · `]), `probe ${overview.version}`);
}

/** @type {() => void} */
function showVerdict() {
  const { word, summary, evidence, notes } = overview;
  const sentence = summary.startsWith(word) ? summary.slice(word.length) : ` ${summary}`;
  const first = overview.findings[0];
  const start = first && overview.command !== "check" ? sentence.indexOf(first.text) : -1;
  const words = start < 0 ? [sentence] : [sentence.slice(0, start), linkTo(first.at, {}, first.text), sentence.slice(start + first.text.length)];
  const rows = evidence.map((/** @type {string[]} */ [label, text], /** @type {number} */ at) => [evidence[at - 1]?.[0] === label ? "" : label, text]);
  const redacted = overview.is_redacted && "Tensor values, prompts and token ids are left out of this report.";
  const remarks = [!first && overview.coverage, ...notes.slice(0, NOTES_UP_TOP), redacted].filter(Boolean);
  byId("verdict").dataset.tone = overview.tone;
  fill(
    byId("verdict"),
    element("h1", {}, element("span", { class: "word" }, word), words),
    rows.length > 0 && grid(null, rows),
    remarks.map((remark) => element("p", {}, remark)),
    first && element("p", {}, linkTo(first.at, { id: "inspect" }, "Inspect this op ↓")),
  );
}

/** @type {() => void} */
function showChain() {
  const { chain } = overview;
  const station = (/** @type {Plain} */ hop, /** @type {number} */ at) => {
    const role = at === 0 ? (overview.word === "traced" ? "written here" : "first seen here") : hop.reinterpreted && "read as another type";
    const arrow = at > 0 && element("span", { class: `arrow ${hop.link === "equal bits only" ? "weak" : ""}` }, hop.link);
    const lines = [element("small", {}, role && element("b", {}, `${role} · `), hop.when), element("strong", {}, hop.place), element("code", {}, hop.value)];
    const file = element("small", { title: hop.source }, hop.source.split("/").pop());
    return element("li", {}, arrow, linkTo(hop.at, { class: `station ${role ? "key" : ""}` }, lines, file));
  };
  byId("chain").hidden = chain.length === 0;
  fill(byId("chain"), element("h2", {}, "Where the value came from"), element("ol", {}, chain.map(station)));
}

/** @type {(id: string, title: string, ...children: Child[]) => HTMLElement} */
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
  const notes = overview.notes.map((/** @type {string} */ note) => element("p", {}, note));
  const leftOut = overview.left_out && element("p", { id: "left-out" }, `${overview.left_out} For the rest, run `, element("code", {}, viewCommand()));
  const parts = present([overview.coverage && element("p", {}, overview.coverage), table && element("p", {}, table), notes, leftOut]);
  return parts.length > 0 && section("coverage", isPair() ? "What was compared, and what was not" : "Notes", parts);
}

/** Those that differ come first. @type {(roles: string[]) => Child} */
function settingsSection(roles) {
  /** @type {Plain[]} */
  const dumps = overview.dumps;
  const differing = new Set(overview.settings.map((/** @type {Plain} */ setting) => setting.name));
  const names = new Set([...differing, ...dumps.flatMap((dump) => Object.keys(dump.settings))]);
  const rows = [...names].map((name) => [name, ...dumps.map((dump) => (Object.hasOwn(dump.settings, name) ? dump.settings[name] : "unset"))]);
  const table = grid(["", ...roles], [...rows, ["recorded", ...dumps.map((dump) => dump.holds)]]);
  [...table.tBodies[0].rows].slice(0, differing.size).forEach((row) => row.classList.add("differs"));
  const count = differing.size === 0 ? "none differs" : `${differing.size} ${differing.size === 1 ? "differs" : "differ"}`;
  return section("settings", `Versions and settings${isPair() ? `: ${count}` : ""}`, table);
}
