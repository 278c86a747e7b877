// The tree of a step's calls. Only the rows in view exist, so its size does not matter.

const ROW_HEIGHT = 24;

/** @type {{step?: Step, open: Set<number>, rows: number[][], selected: number, filters: Set<number>}} */
const tree = { open: new Set(), rows: [], selected: -1, filters: new Set() };

/** @type {() => string} */
const query = () => /** @type {HTMLInputElement} */ (byId("search")).value.trim().toLowerCase();

/** @type {() => boolean} */
const isNarrowed = () => query() !== "" || tree.filters.size > 0;

/** @type {(step: Step | undefined, selected: number) => void} */
function showTree(step, selected) {
  if (step !== tree.step) {
    Object.assign(tree, { step, open: new Set(step?.roots.slice(0, 1)) });
    showFilters();
  }
  tree.selected = selected;
  for (let call = step?.calls[selected]?.parent; call >= 0; call = step.calls[call].parent) tree.open.add(call);
  listRows();
  const [box, top] = [byId("tree"), ROW_HEIGHT * tree.rows.findIndex(([call]) => call === selected)];
  if (top >= 0 && (top < box.scrollTop || top > box.scrollTop + box.clientHeight - ROW_HEIGHT)) box.scrollTop = top - box.clientHeight / 3;
  drawRows();
}

/** @type {() => void} */
function showFilters() {
  const words = isPair() ? ["made error", "inherited", "unmatched", "not recorded"] : [overview.command === "trace" ? "on the path" : "finding", "non-finite", "not recorded"];
  const button = (/** @type {number} */ mark) => {
    const count = tree.step?.calls.filter((call) => call.mark === mark).length ?? 0;
    const toggle = (/** @type {Event} */ event) => {
      if (!tree.filters.delete(mark)) tree.filters.add(mark);
      /** @type {Element} */ (event.currentTarget).setAttribute("aria-pressed", String(tree.filters.has(mark)));
      narrowRows();
    };
    const properties = { onclick: toggle, "aria-pressed": tree.filters.has(mark), disabled: count || tree.filters.has(mark) ? undefined : "" };
    return element("button", properties, `${MARKS[mark].sign} ${MARKS[mark].word} ${count.toLocaleString("en")}`);
  };
  fill(byId("filters"), words.map(markOf).map(button));
}

/** @type {() => void} */
function narrowRows() {
  listRows();
  byId("tree").scrollTop = 0;
  drawRows();
}

/** @type {() => void} */
function showWholeTree() {
  /** @type {HTMLInputElement} */ (byId("search")).value = "";
  tree.filters.clear();
  showFilters();
  showTree(tree.step, tree.selected);
}

/** Without the parts that it shares with another name. @type {(name: string, other?: string) => string} */
function ownPart(name, other = "") {
  const [parts, others] = [name.split("."), other.split(".")];
  const first = parts.findIndex((part, at) => part !== others[at]);
  if (first <= 0) return name;
  // A number alone says too little, unless it is all that a list's member adds.
  return parts.slice(first < others.length && /^\d+$/.test(parts[first]) ? first - 1 : first).join(".");
}

/** A star in the search stands for any text between these parts. @type {(text: string, parts: string[]) => boolean} */
function holdsInOrder(text, parts) {
  let end = 0;
  return parts.every((part) => {
    const start = text.indexOf(part, end);
    end = start + part.length;
    return start >= 0;
  });
}

/** Each row is a call and its depth. A search or a filter gives a flat list. @type {() => void} */
function listRows() {
  const [calls, wanted] = [tree.step?.calls ?? [], query().split("*")];
  tree.rows = [];
  if (isNarrowed()) {
    calls.forEach((call, index) => {
      const isMarked = tree.filters.size === 0 || tree.filters.has(call.mark);
      if (isMarked && holdsInOrder(`${call.name} ${call.class}`.toLowerCase(), wanted)) tree.rows.push([index, 0]);
    });
  } else {
    const pending = (tree.step?.roots ?? []).map((call) => [call, 0]).reverse();
    for (let row; (row = pending.pop()); ) {
      tree.rows.push(row);
      const children = tree.open.has(row[0]) ? calls[row[0]].children : [];
      for (let at = children.length - 1; at >= 0; at--) pending.push([children[at], row[1] + 1]);
    }
  }
  byId("rows").style.height = `${tree.rows.length * ROW_HEIGHT}px`;
}

/** @type {() => void} */
function drawRows() {
  const box = byId("tree");
  const first = Math.max(Math.floor(box.scrollTop / ROW_HEIGHT) - 5, 0);
  const shown = tree.rows.slice(first, first + Math.ceil(box.clientHeight / ROW_HEIGHT) + 10);
  const isEmpty = tree.rows.length === 0 && tree.step !== undefined;
  fill(byId("rows"), shown.map(([call, depth], at) => treeRow(call, depth, first + at)), isEmpty && quiet("No op of this step matches."));
}

/** @type {(index: number, depth: number, place: number) => HTMLElement} */
function treeRow(index, depth, place) {
  const { name, class: kind, parent, mark, level, children } = tree.step.calls[index];
  const around = tree.step.calls[parent]?.name;
  const folds = children.length > 0 && !isNarrowed();
  // msprobe begins every name alike, and a module's own is not the start of its children's.
  const isInside = name.startsWith(`${around}.`) || /^(Module|Cell)\./.test(name);
  const shown = isInside && !isNarrowed() ? ownPart(name, around) : name.replace(/^(Module|Cell)\./, "");
  const fold = (/** @type {Event} */ event) => {
    event.stopPropagation();
    foldRow(index, !tree.open.has(index));
  };
  const aside = kind || (isNarrowed() && around ? `in ${around}` : "");
  return element(
    "div",
    {
      class: "row",
      role: "treeitem",
      title: name,
      style: `top: ${place * ROW_HEIGHT}px; padding-left: ${Math.min(depth, 12) * 13}px`,
      "aria-level": depth + 1,
      "aria-selected": index === tree.selected,
      "aria-expanded": folds ? tree.open.has(index) : undefined,
      onclick: () => selectRow(index),
    },
    !isNarrowed() && element("span", { class: "fold", onclick: folds ? fold : null }, folds && (tree.open.has(index) ? "▾" : "▸")),
    element("span", { class: "name", style: isFinding(mark) ? `${markStyle(mark)}; font-weight: 600` : undefined }, element("bdi", {}, shown)),
    element("span", { class: "aside quiet" }, aside),
    element("span", { class: "level", style: markStyle(mark) }, levelText(level)),
    element("span", { class: "sign", style: markStyle(mark), title: MARKS[mark].word }, MARKS[mark].sign),
  );
}

/** @type {(call: number, open: boolean) => void} */
function foldRow(call, open) {
  if (open) tree.open.add(call);
  else tree.open.delete(call);
  listRows();
  drawRows();
}

/** @type {(call: number) => void} */
const selectRow = (call) => void go({ rank: tree.step.rank, step: tree.step.step, call }, false);

/** @type {(event: KeyboardEvent) => void} */
function onTreeKey(event) {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = tree.rows[tree.rows.findIndex(([call]) => call === tree.selected) + move];
  if (next) selectRow(next[0]);
  else if (event.key === "ArrowRight" || event.key === "ArrowLeft") foldRow(tree.selected, event.key === "ArrowRight");
  if (event.key.startsWith("Arrow")) event.preventDefault();
}
