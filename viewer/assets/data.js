// Gets the parts of the report, from this file or from the server. The Rust structs of the same names define them.

/** @typedef {{rank: number, step: number, call?: number | null, value?: number | null, weight?: string | null}} Address */
/** @typedef {{text: string, at: Address}} Link */
/** @typedef {{name: string, class: string, parent: number, mark: number, repeat: number, level: number, children: number[]}} Call */
/** @typedef {{call: number, slot: string, isOutput: boolean, isNew: boolean, mark: number, level: number, explained: number}} Value */
/** @typedef {{rank: number, step: number, calls: Call[], values: Value[], roots: number[]}} Step */
/** @typedef {Record<string, any>} Plain */

const CALLS_IN_A_RUN = 64;
const MOST_CACHED = 40;
const source = JSON.parse(byId("data").textContent);
const isServed = source.parts === null;
/** @type {Map<string, Promise<any>>} */
const cache = new Map();
/** @type {Plain} */
let overview;

/** @type {() => boolean} */
const isPair = () => overview.command === "compare";

/** @type {(packed: string) => Promise<any>} */
function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Fails with a sentence for the reader. @type {(key: string) => Promise<any>} */
async function request(key) {
  if (!isServed) {
    if (key in source.parts) return unpack(source.parts[key]);
    throw new Error(`This was left out to keep the file small. To see it, ${viewAdvice().replaceAll("`", "")}`);
  }
  const response = await fetch(key).catch(() => Promise.reject(new Error("probe view is no longer running.")));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @type {() => string} */
const viewAdvice = () =>
  overview.view_command ? `run \`${overview.view_command}\`` : "replay with `--dump-path replay`, and run `probe view` on both dumps.";

/** @type {(kind: string, at: Address, number: number, convert?: (part: any) => any) => Promise<any>} */
function load(kind, at, number, convert = (part) => part) {
  const key = `${kind}/${at.rank}/${at.step}/${number}`;
  const part = cache.get(key) ?? request(key).then(convert);
  cache.delete(key);
  cache.set(key, part);
  part.catch(() => cache.delete(key));
  if (cache.size > MOST_CACHED) cache.delete(cache.keys().next().value);
  return part;
}

/** @type {(at: Address) => Promise<Step>} */
async function loadStep(at) {
  if (!overview.heat.some((/** @type {Plain} */ heat) => heat.rank === at.rank && heat.steps.includes(at.step))) {
    throw new Error(`Step ${at.step} of rank ${at.rank} is not in ${isPair() ? "both dumps" : "the dump"}.`);
  }
  return load("table", at, 0, (table) => fromColumns(table, at));
}

/** @type {(at: Address) => Promise<Plain>} */
const loadPanel = async (at) => (await load("panels", at, Math.floor(at.call / CALLS_IN_A_RUN)))[at.call % CALLS_IN_A_RUN];

/** @type {(table: Plain, at: Address) => Step} */
function fromColumns(table, { rank, step }) {
  /** @type {Step} */
  const made = { rank, step, calls: [], values: [], roots: [] };
  const repeats = new Int32Array(table.texts.length);
  table.call_name.forEach((/** @type {number} */ name, /** @type {number} */ index) => {
    const parent = table.call_parent[index] ? index - table.call_parent[index] : -1;
    (parent < 0 ? made.roots : made.calls[parent].children).push(index);
    const [mark, repeat] = [table.call_mark[index], repeats[name]++];
    made.calls.push({ name: table.texts[name], class: table.texts[table.call_class[index]], parent, mark, repeat, level: NaN, children: [] });
  });
  let call = 0;
  table.value_call.forEach((/** @type {number} */ advance, /** @type {number} */ index) => {
    call += advance;
    const [flags, level] = [table.value_flags[index], readLevel(table.value_level[index])];
    const [slot, mark, explained] = [table.texts[table.value_slot[index]], table.value_mark[index], table.value_explained[index]];
    made.values.push({ call, slot, isOutput: flags % 2 === 1, isNew: flags >= 2, mark, level, explained });
    if (flags % 2 === 1 && level >= (made.calls[call].level || 0)) made.calls[call].level = level;
  });
  return made;
}
