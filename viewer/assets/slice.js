// Reads any slice of a tensor from the server.

/** Elements further apart than this share of the golden one are shaded. */
const APART = 0.1;
/** What was typed last, and for which value. It outlives the panel, which is drawn anew at times. */
const typed = { place: "", text: "", wasRead: false };

/** @type {(at: Address, roles: string[]) => {box: HTMLElement, pick: (index: string) => void}} */
function sliceReader(at, roles) {
  const input = element("input", { class: "mono", placeholder: "0, 3:8, -16:", "aria-label": "Slice", size: 30 });
  const result = element("div", { class: "slice" });
  const place = `${at.rank}/${at.step}/${at.value}`;
  input.oninput = () => Object.assign(typed, { place, text: input.value, wasRead: false });
  const read = async () => {
    const index = input.value;
    Object.assign(typed, { place, text: index, wasRead: true });
    const shown = await request(`slice/${place}?${new URLSearchParams({ index })}`).then(sliceTable, (error) => notice(error.message));
    if (index === input.value) fill(result, shown);
  };
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    read();
  };
  if (typed.place === place) input.value = typed.text;
  if (typed.place === place && typed.wasRead) read();
  const hint = `as in NumPy, or click the map${roles.length > 1 ? "; the target stands above the golden run, shaded where 10% apart" : ""}`;
  const form = element("form", { onsubmit: submit }, input, " ", element("button", {}, "Read"));
  const pick = (/** @type {string} */ index) => {
    input.value = index;
    read().then(() => result.scrollIntoView({ block: "nearest" }));
  };
  return { box: element("div", { class: "wide", id: "slice" }, element("h3", {}, "Slice ", quiet(hint)), form, result), pick };
}

/** @type {(slice: Plain) => Child[]} */
function sliceTable({ columns, rows, is_cut }) {
  const cell = (/** @type {Plain[]} */ sides) => {
    const [target, golden] = [sides[0].value, sides.at(-1).value];
    const isApart = target !== golden && sides.every((side) => side.bits) && !target.endsWith("j") && !(Math.abs(target - golden) <= APART * Math.abs(golden));
    return element("td", { class: isApart ? "apart" : undefined, title: sides.map((side) => side.bits).join("\n") }, target, sides.length > 1 && quiet(`\n${golden}`));
  };
  const head = element("tr", {}, element("th"), columns.map((/** @type {number} */ column) => element("th", {}, String(column))));
  const row = (/** @type {Plain} */ { index, cells }) => element("tr", {}, element("th", {}, bracketed(index)), cells.map(cell));
  return [is_cut && element("p", { class: "quiet" }, "Only the first 64 rows and columns are shown."), element("table", {}, head, rows.map(row))];
}
