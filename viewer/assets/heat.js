// The heat map of steps by layers, for each rank.

const HEAT_HEIGHT = 200;
const MARK_ROOM = 14;

/** @type {() => void} */
function showHeat() {
  /** @type {Plain[]} */
  const ranks = overview.heat.filter((/** @type {Plain} */ heat) => heat.cells.length > 0);
  const cells = ranks.flatMap((heat) => heat.cells).filter(Boolean);
  if (cells.length === 0) return fill(byId("heat"), notice("No step has a measured tensor."));
  const levels = cells.map((cell) => cell.level).filter((level) => level > 0).sort((a, b) => a - b);
  // With no finding, even the largest error should look mild.
  const headroom = cells.some((cell) => cell.is_finding) ? 1 : 10;
  const scale = new Scale(levels[0], headroom * (levels.at(-1) ?? 0));
  const rowHeight = Math.min(Math.max(HEAT_HEIGHT / ranks.reduce((sum, heat) => sum + heat.rows.length + 0.5, 0), 4), 44);
  fill(byId("heat"), ranks.map((heat, at) => rankHeat(heat, scale, rowHeight, String(heat.columns) !== String(ranks[at + 1]?.columns))));
  const beyond = cells.some((cell) => readLevel(cell.level) === Infinity) && (isPair() ? "non-finite, or differs outright" : "NaN or inf");
  fill(byId("heat-legend"), scale.legend(beyond), cells.some((cell) => cell.is_finding) && findingKey());
}

/** @type {(ends: (string | number)[], between: string) => string} */
const span = ([first, last], between) => (first === last ? `${first}` : `${first}${between}${last}`);

/** Where cells are smaller than a mark, the earliest finding stands for its neighbours. @type {(heat: Plain, rowHeight: number) => Set<number>} */
function markedCells(heat, rowHeight) {
  const width = heat.columns.length;
  const [down, across] = [MARK_ROOM / (rowHeight + 1), (MARK_ROOM * width) / Math.max(byId("heat").clientWidth - 80, 1)];
  /** @type {number[]} */
  const marked = [];
  heat.cells.forEach((/** @type {Plain | null} */ cell, /** @type {number} */ at) => {
    const isNear = (/** @type {number} */ other) => Math.floor(at / width) - Math.floor(other / width) < down && Math.abs((at % width) - (other % width)) < across;
    if (cell?.is_finding && !marked.some(isNear)) marked.push(at);
  });
  return new Set(marked);
}

/** @type {(heat: Plain, scale: Scale, rowHeight: number, hasAxis: boolean) => HTMLElement} */
function rankHeat(heat, scale, rowHeight, hasAxis) {
  const width = heat.columns.length;
  const marked = markedCells(heat, rowHeight);
  const cell = (/** @type {Plain | null} */ found, /** @type {number} */ at) => {
    if (!found) return element("i");
    const level = readLevel(found.level);
    const text = `${span(heat.columns[at % width], " to ")}, step ${span(heat.rows[Math.floor(at / width)], "–")}\nup to ${levelText(level)}`;
    const known = overview.findings.find((/** @type {Link} */ link) => found.is_finding && isSameStep(link.at, found.at) && link.at.value === found.at.value);
    return linkTo(known?.at ?? found.at, {
      class: marked.has(at) ? "found" : undefined,
      style: `background: ${css(scale.colour(level))}`,
      tabindex: marked.has(at) ? 0 : -1,
      "aria-label": text,
      onmousemove: (/** @type {MouseEvent} */ event) => tip(text.replace("up to differs", "differs outright").replace("up to NaN", "NaN"), event.clientX, event.clientY),
      onmouseleave: () => tip(),
    });
  };
  const row = (/** @type {number[]} */ steps, /** @type {number} */ down) => [
    element("span", { class: "step", style: `height: ${rowHeight}px` }, down % Math.ceil(13 / rowHeight) === 0 && `step ${span(steps, "–")}`),
    heat.cells.slice(down * width, (down + 1) * width).map((/** @type {Plain} */ found, /** @type {number} */ at) => cell(found, down * width + at)),
  ];
  const label = (/** @type {string[]} */ [name], /** @type {number} */ at) => {
    const end = name.split(".").pop();
    if (/^\d+$/.test(end)) return element("span", { class: "layer", title: name }, (width <= 18 || Number(end) % Math.ceil(width / 14) === 0) && end);
    return element("span", { class: "layer word-label", title: name }, at % Math.ceil(width / 44) === 0 && end);
  };
  return element(
    "div",
    { class: "heat", style: `grid-template-columns: auto repeat(${width}, minmax(0, 1fr))` },
    overview.heat.length > 1 && element("span", { class: "rank" }, `rank ${heat.rank}`),
    heat.rows.map(row),
    hasAxis && [element("span", { class: "step", style: "align-items: start; line-height: 17px" }, "layer"), heat.columns.map(label)],
  );
}
