// The URL fragment names an op as a person would: #step=0&rank=0&op=layers.2.mlp&call=1&slot=output.0

/** A value that a module hands to a child is "child slot". @type {(step: Step, at: Address) => string} */
function slotName(step, at) {
  const value = step.values[at.value];
  return value.call === at.call ? value.slot : `${step.calls[value.call].name} ${value.slot}`;
}

/** @type {(at: Address, step?: Step) => string} */
function fragmentOf(at, step) {
  const words = new URLSearchParams({ step: String(at.step), rank: String(at.rank) });
  const call = step?.calls[at.call];
  if (call) words.set("op", call.name);
  if (call?.repeat) words.set("call", String(call.repeat));
  if (call && step.values[at.value]) words.set("slot", slotName(step, at));
  if (call && at.weight) words.set("weight", at.weight);
  // The names of a step that has not been read yet are not known.
  if (!step && Number.isInteger(at.call)) words.set("at", Number.isInteger(at.value) ? `${at.call}.${at.value}` : String(at.call));
  return `#${words}`;
}

/** Null if the fragment names nothing. @type {() => Promise<(Address & {unknown?: string}) | null>} */
async function addressInFragment() {
  const words = new URLSearchParams(location.hash.slice(1));
  if (!overview.start || !["op", "step", "rank"].some((name) => words.has(name))) return null;
  const at = { rank: Number(words.get("rank") ?? overview.start.rank), step: Number(words.get("step") ?? overview.start.step) };
  const [op, step] = [words.get("op"), await loadStep(at).catch(() => null)];
  const [numbered, numberedValue] = (words.get("at") ?? "").split(".").map((number) => parseInt(number));
  if (op === null && step?.calls[numbered]) return { ...at, call: numbered, value: step.values[numberedValue] ? numberedValue : null };
  if (!step || op === null) return at;
  const find = (/** @type {(name: string) => boolean} */ fits) =>
    step.calls.findIndex((call) => fits(call.name) && call.repeat === Number(words.get("call") ?? 0));
  const call = [find((name) => name === op), find((name) => name.endsWith(`.${op}`))].find((index) => index >= 0);
  if (call === undefined) return { ...at, unknown: op };
  const isNamed = (/** @type {Value} */ value, /** @type {number} */ index) =>
    (value.call === call || isFinding(value.mark)) && slotName(step, { ...at, call, value: index }) === words.get("slot");
  const value = step.values.findIndex(isNamed);
  return { ...at, call, value: value < 0 ? null : value, weight: words.get("weight") };
}

/** @type {(at: Address, properties: Record<string, any>, ...children: Child[]) => HTMLElement} */
function linkTo(at, properties, ...children) {
  const follow = (/** @type {MouseEvent} */ event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(at, true);
  };
  return element("a", { href: fragmentOf(at), onclick: follow, ...properties }, children);
}
