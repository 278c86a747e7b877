// Starts the page, and moves it from one address to another.

/** @type {Address | undefined} */
let current;
/** The finding that was visited last. */
let finding = 0;

/** @type {(a: Address, b: Address) => boolean} */
const isSameStep = (a, b) => a.rank === b.rank && a.step === b.step;

/** Shows an address and puts it in the URL. @type {(at: Address, reveal: boolean) => Promise<void>} */
async function go(at, reveal) {
  // Entered at once, so that a quick second move cannot lose it; the op's name is known only later.
  history.pushState(null, "", fragmentOf(at));
  const showing = show(at, (step) => history.replaceState(null, "", fragmentOf(current, step)));
  const shown = current;
  await showing;
  if (shown !== current) return;
  if (reveal) byId("explorer").scrollIntoView();
  tip();
}

/** @type {(wanted: Address & {unknown?: string}, onChosen?: (step: Step) => void) => Promise<void>} */
async function show(wanted, onChosen) {
  const at = (current = { ...wanted });
  showPosition(at);
  const step = await loadStep(at).catch((error) => error);
  if (at !== current) return;
  if (step instanceof Error) {
    showNoChart(step.message);
    showTree(undefined, -1);
    return void fill(byId("panel"), notice(step.message));
  }
  if (step !== tree.step) showChart(step);
  const marked = step.calls.findIndex((/** @type {Call} */ call) => isFinding(call.mark));
  at.call = wanted.unknown === undefined ? (at.call ?? Math.max(marked, 0)) : null;
  onChosen?.(step);
  showTree(step, at.call ?? -1);
  if (step.calls[at.call]) await showPanel(step, at);
  else fill(byId("panel"), notice(wanted.unknown === undefined ? "This step has no call." : `No op of this step is named ${wanted.unknown}.`));
}

/** @type {(at: Address) => void} */
function showPosition(at) {
  /** @type {Link[]} */
  const findings = overview.findings;
  const isHere = (/** @type {Link} */ link) => isSameStep(link.at, at) && link.at.call === at.call;
  if (findings.some(isHere) && !isHere(findings[finding])) finding = findings.findIndex(isHere);
  byId("stepper").hidden = findings.length < 2;
  byId("position").textContent = `${overview.command === "trace" ? "hop" : "finding"} ${finding + 1} of ${findings.length}`;

  /** @type {Plain[]} */
  const ranks = overview.heat;
  const picker = (/** @type {"rank" | "step"} */ name, /** @type {number[]} */ numbers) => {
    // A list of thousands would take longer to build than the rest of the page.
    const near = numbers.filter((number, index) => Math.abs(number - at[name]) <= 200 || index % Math.ceil(numbers.length / 200) === 0);
    const options = near.map((number) => element("option", { selected: number === at[name] ? "" : undefined }, String(number)));
    const onchange = (/** @type {any} */ event) => moveOpenOp({ [name]: Number(event.target.value) });
    return element("label", {}, `${name} `, element("select", { id: name, onchange }, options));
  };
  const steps = ranks.find((heat) => heat.rank === at.rank)?.steps ?? [];
  fill(byId("picker"), picker("step", steps), ranks.length > 1 && picker("rank", ranks.map((heat) => heat.rank)));
}

/** Opens the op of the same name in another step or rank. @type {(change: {step?: number, rank?: number}) => Promise<void>} */
async function moveOpenOp(change) {
  const at = tree.step ? { ...current, ...change } : { rank: current.rank, step: current.step, ...change };
  history.pushState(null, "", fragmentOf(at, tree.step));
  await show(await addressInFragment());
}

/** @type {(by: number) => void} */
function visitFinding(by) {
  const count = overview.findings.length;
  if (count === 0) return;
  finding = (finding + by + count) % count;
  go(overview.findings[finding].at, true);
}

/** Canvases keep the colours and width that they were drawn with. @type {() => void} */
function redraw() {
  showTexts();
  showOutcome();
  showHeat();
  if (!tree.step) return;
  showChart(tree.step);
  drawRows();
  if (tree.step.calls[current.call]) showPanel(tree.step, current);
}

/** @type {() => void} */
function switchTheme() {
  document.documentElement.dataset.theme = theme() === "dark" ? "light" : "dark";
  redraw();
}

/** @type {(event: KeyboardEvent) => void} */
function onKey(event) {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.key === "Escape") {
    target.blur();
    showWholeTree();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
  const action = { n: () => visitFinding(1), p: () => visitFinding(-1), t: switchTheme, "/": () => byId("search").focus() }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

/** @type {() => Promise<void>} */
async function followFragment() {
  const named = await addressInFragment();
  if (named ?? overview.start) await show(named ?? overview.start);
  if (named) byId("explorer").scrollIntoView();
}

/** @type {() => Promise<void>} */
async function start() {
  overview = await unpack(source.overview);
  showStory();
  const what = isPair() ? "Error" : "Largest value";
  fill(byId("chart-title"), `${what} along execution order `, quiet("log scale"));
  fill(byId("heat-title"), `${what} by step and layer`);
  byId("glance").hidden = byId("explorer").hidden = !overview.start;
  showTexts();
  showOutcome();
  showHeat();
  byId("previous").onclick = () => visitFinding(-1);
  byId("next").onclick = () => visitFinding(1);
  byId("theme").onclick = switchTheme;
  byId("search").oninput = narrowRows;
  byId("search").onkeydown = (event) => void (event.key === "Enter" && tree.rows.length > 0 && selectRow(tree.rows[0][0]));
  Object.assign(byId("tree"), { onscroll: drawRows, onkeydown: onTreeKey });
  addEventListener("keydown", onKey);
  addEventListener("popstate", followFragment);
  // A phone's keyboard changes the height alone, and must not take away the field that it is for.
  let width = innerWidth;
  addEventListener("resize", () => {
    if (width === innerWidth) return drawRows();
    width = innerWidth;
    redraw();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  await followFragment();
  document.body.dataset.ready = "";
}

start();
