// One tensor's error map, histograms and worst elements.

/** The cells of a map that are not tenths of a decade. */
const CELLS = { nonFinite: 999, zero: -998, padding: -999, notCompared: -997 };
/** @type {Record<number, {colour: number[], words: string}>} */
const LEFT_OUT = {
  [CELLS.padding]: { colour: [128, 128, 128, 110], words: "padding, left out" },
  [CELLS.notCompared]: { colour: [200, 160, 60, 70], words: "not whole in both runs" },
};
/** @type {uPlot | undefined} */
let histogram;

/** A row's place on all axes but the last. @type {(shape: number[], row: number) => number[]} */
function rowIndex(shape, row) {
  const index = [];
  for (const size of shape.slice(0, -1).reverse()) {
    index.unshift(row % size);
    row = Math.floor(row / size);
  }
  return index;
}

/** @type {(index: (number | string)[]) => string} */
const bracketed = (index) => `[${index.join(", ")}]`;

/** What a map's axes are called. @type {(map: Plain) => {title: string, down: string, across: string, row: string}} */
function mapWords(map) {
  if (map.is_by_pixel && map.shape.length === 2) return { title: "over time", down: "sample", across: "frame", row: "sample" };
  if (map.is_by_pixel) return { title: "over height and width", down: "line", across: "column", row: "sample and line" };
  const across = map.is_sketch ? "bucket" : "channel";
  return { title: `by token and ${across}`, down: "token", across, row: "row" };
}

/** `pick` is given the index of a cell that is clicked. @type {(map: Plain, isDifference: boolean, pick: ((index: string) => void) | null) => HTMLElement} */
function mapFigure(map, isDifference, pick) {
  const [rows, columns] = [0, 1].map((axis) => Math.ceil(map.size[axis] / map.cell[axis]));
  const levelOf = (/** @type {number} */ code) => (code === CELLS.nonFinite ? Infinity : code === CELLS.zero ? 0 : 10 ** (code / 10));
  /** @type {number[]} */
  const levels = map.cells.filter((/** @type {number} */ code) => Math.abs(code) <= 900).map(levelOf).sort((/** @type {number} */ a, /** @type {number} */ b) => a - b);
  const scale = new Scale(Math.min(levels[Math.floor(levels.length / 4)], levels.at(-1) / 3), levels.at(-1) ?? 0);
  const text = (/** @type {number} */ level) => (isDifference ? levelText(level) : plainNumber(level));
  const { title, down: downNoun, across: noun, row: rowNoun } = mapWords(map);
  const height = Math.min(Math.max(rows * 12, 48), 288);
  // A picture keeps its proportions.
  const widest = noun === "column" ? `max-width: ${Math.max((height * map.size[1]) / map.size[0], 96) + 96}px` : "";
  const canvas = element("canvas", { width: columns, height: rows, style: `height: ${height}px` });
  const image = new ImageData(columns, rows);
  map.cells.forEach((/** @type {number} */ code, /** @type {number} */ at) =>
    image.data.set(LEFT_OUT[code]?.colour ?? [...scale.colour(levelOf(code)), 255], 4 * at));
  canvas.getContext("2d").putImageData(image, 0, 0);

  const cellAt = (/** @type {MouseEvent} */ event) => {
    const within = (/** @type {number} */ share, /** @type {number} */ count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const cell = [within(event.offsetY / canvas.clientHeight, rows), within(event.offsetX / canvas.clientWidth, columns)];
    const ends = cell.map((at, axis) => [at * map.cell[axis], Math.min((at + 1) * map.cell[axis], map.size[axis]) - 1]);
    return { code: map.cells[cell[0] * columns + cell[1]], down: ends[0], across: ends[1] };
  };
  const rowName = (/** @type {number} */ row) => bracketed(rowIndex(map.shape, row));
  canvas.addEventListener("mousemove", (/** @type {MouseEvent} */ event) => {
    const { code, down, across } = cellAt(event);
    const what = LEFT_OUT[code]?.words ?? (code === CELLS.nonFinite ? "NaN or inf" : `up to ${text(levelOf(code))}`);
    tip(`${rowNoun} ${span(down.map(rowName), " to ")}, ${noun} ${span(across, "–")}\n${what}`, event.clientX, event.clientY);
  });
  canvas.addEventListener("mouseleave", () => tip());
  canvas.addEventListener("click", (/** @type {MouseEvent} */ event) => {
    const { down, across } = cellAt(event);
    const index = rowIndex(map.shape, down[0]).map((at, axis, all) => (axis === all.length - 1 ? `${at}:${at + Math.max(map.cell[0], 4)}` : at));
    if (map.is_by_pixel) index.splice(0, 1, ...(index.length > 1 ? [index[0], 0] : [down[0], "0:8"]));
    pick?.([...index, `${across[0]}:${across[0] + Math.max(map.cell[1], 8)}`].join(", "));
  });

  const leftOut = Object.entries(LEFT_OUT).filter(([code]) => map.cells.includes(Number(code)));
  const leftOutKeys = leftOut.map(([, { colour, words }]) => swatch(faded(css(colour.slice(0, 3)), colour[3] / 255), words));
  const ticks = (/** @type {string} */ kind, /** @type {Child[]} */ texts) => element("div", { class: `ticks ${kind}` }, texts.map((each) => element("span", {}, each)));
  const ofSketch = `estimated from sketches${map.is_by_pixel ? "" : ": a bucket holds every 64th channel"}`;
  const ofCell = map.is_by_pixel ? "over all channels, with one sample below another" : map.cell[0] * map.cell[1] > 1 && "each cell shows its worst element";
  const hint = map.is_sketch ? ofSketch : ofCell;
  return element(
    "div",
    { class: "wide", id: "map" },
    element("h3", {}, `${isDifference ? "Error" : "Size"} ${title} `, quiet(hint)),
    element(
      "div",
      { class: "map", style: widest },
      ticks("down", map.shape.length > 1 ? [rowName(0), rows > 3 && downNoun, rows > 1 && rowName(map.size[0] - 1)] : []),
      canvas,
      element("i"),
      ticks("", ["0", noun, String(map.size[1] - 1)]),
    ),
    element("div", { class: "legend" }, scale.legend(map.cells.includes(CELLS.nonFinite) && "NaN or inf", text), leftOutKeys),
  );
}

/** `box` is already on the page, so that it has a width. @type {(box: HTMLElement, found: Plain, roles: string[]) => void} */
function drawHistogram(box, { low, high, counts }, roles) {
  const edges = Array.from({ length: counts[0].length + 1 }, (_, at) => low + ((high - low) * at) / counts[0].length);
  // On a log scale, where a few stray elements still show.
  const heights = counts.map((/** @type {number[]} */ side) => [...side, side.at(-1)].map((count) => (count ? Math.log10(count) : -0.4)));
  const [colours, text] = [["bad", "fine"].slice(-counts.length).map(themeColour), themeColour("quiet")];
  const series = colours.map((colour, at) => ({
    stroke: colour, width: 1.5, dash: at ? [4, 3] : [], fill: faded(colour, 0.16), fillTo: () => -0.4, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }),
  }));
  const labels = (/** @type {(tick: number) => number} */ convert) => (/** @type {uPlot} */ _, /** @type {number[]} */ ticks) => ticks.map((tick) => plainNumber(convert(tick)));
  const options = {
    width: box.clientWidth,
    height: 180,
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false }, y: { range: [-0.4, Math.max(...heights.flat(), 1) + 0.2] } },
    axes: [{ ...plainAxis(text), size: 24, values: labels((tick) => tick) }, { ...plainAxis(text), size: 48, space: 20, incrs: [1, 2, 3], values: labels((tick) => 10 ** tick) }],
    series: [{}, ...series],
  };
  fill(box, element("h3", {}, "Values ", quiet("elements in each bin")));
  histogram?.destroy();
  histogram = new uPlot(/** @type {any} */ (options), [edges, ...heights], box);
  box.append(element("div", { class: "legend" }, colours.map((colour, at) => swatch(colour, at ? `${roles[at]} (dashed)` : roles[at]))));
}

/** @type {(worst: Plain[], roles: string[]) => HTMLElement} */
function worstTable(worst, roles) {
  const reading = (/** @type {Plain} */ { value, bits }) => [value, element("code", { class: "quiet" }, bits)];
  const rows = worst.map(({ index, sides }) => [bracketed(index), ...sides.flatMap(reading)]);
  return element("div", { id: "worst", style: "overflow: auto" }, element("h3", {}, roles.length > 1 ? "Worst elements" : "Largest elements"), grid(["index", ...roles.flatMap((role) => [role, "bits"])], rows));
}
