// Error along the order of execution. Zero and "differs outright" have a lane each, below and above the log scale.

const CHART_HEIGHT = 290;
/** @type {uPlot | undefined} */
let chart;

/** @type {(colour: string) => uPlot.Axis} */
function plainAxis(colour) {
  const line = themeColour("line");
  // uPlot scales the size for a dense screen, and reads only whole numbers.
  return { stroke: colour, font: "12px system-ui, sans-serif", grid: { stroke: line, width: 1 }, ticks: { show: false } };
}

/** A hint, which gives way to a button once the chart is zoomed. @type {(plot: uPlot) => HTMLElement} */
function zoomKey(plot) {
  const whole = { min: plot.data[0][0], max: plot.data[0][plot.data[0].length - 1] };
  const key = element("span", { style: "margin-left: auto" }, "drag to zoom");
  const reset = element("button", { onclick: () => plot.setScale("x", whole) }, "Show all");
  (plot.hooks.setScale ??= []).push(() => fill(key, plot.scales.x.min > whole.min || plot.scales.x.max < whole.max ? reset : "drag to zoom"));
  return key;
}

/** In decades. @type {(values: Value[]) => {floor: number, ceiling: number, hasZero: boolean, hasInfinite: boolean}} */
function chartRange(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    for (const level of [value.level, value.explained]) {
      if (level > 0 && level < Infinity) [low, high] = [Math.min(low, Math.log10(level)), Math.max(high, Math.log10(level))];
    }
  }
  if (low > high) [low, high] = [-3, -1];
  // One denormal would squeeze all else into the top of the chart.
  low = Math.max(low, high - 12);
  const [hasZero, hasInfinite] = [0, Infinity].map((level) => values.some((value) => value.level === level));
  return { floor: Math.floor(low) - Number(hasZero), ceiling: Math.ceil(high + 0.05) + Number(hasInfinite), hasZero, hasInfinite };
}

/** @type {(step: Step) => void} */
function showChart(step) {
  const indexes = [...step.values.keys()].filter((at) => {
    const { isNew, mark, level } = step.values[at];
    return (isNew || isFinding(mark)) && !Number.isNaN(level);
  });
  if (indexes.length === 0) return showNoChart("This step has no measured tensor to draw.");
  const values = indexes.map((at) => step.values[at]);
  const { floor, ceiling, hasZero, hasInfinite } = chartRange(values);
  const height = (/** @type {number} */ level) => Math.min(Math.max(Math.log10(level), floor), ceiling);
  const isCarried = (/** @type {Value} */ value) => MARKS[value.mark].colour === "warn";
  let explained = 0;
  const band = values.map((value) => height((explained = value.explained > 0 && !isCarried(value) ? value.explained : explained)));
  const heights = values.map((value) => height(value.level));
  const [fine, carried, text] = ["fine", "carried", "quiet"].map(themeColour);
  const dots = (/** @type {string} */ colour) => ({
    paths: () => null,
    points: { show: (/** @type {uPlot} */ plot) => plot.scales.x.max - plot.scales.x.min < 4000, size: values.length > 300 ? 3.5 : 6, width: 0, fill: colour },
  });
  const tick = (/** @type {number} */ decade) =>
    hasZero && decade === floor ? "0" : hasInfinite && decade === ceiling ? levelText(Infinity) : levelText(Number(`1e${decade}`));
  const decades = Array.from({ length: ceiling - floor + 1 }, (_, at) => floor + at);
  const every = Math.ceil(decades.length / 9);
  const addressOf = (/** @type {number} */ at) => {
    const known = overview.findings.find((/** @type {Link} */ link) => isSameStep(link.at, step) && link.at.value === indexes[at]);
    return known?.at ?? { rank: step.rank, step: step.step, call: values[at].call, value: indexes[at] };
  };
  const found = [...values.keys()].filter((at) => isFinding(values[at].mark));

  chart?.destroy();
  fill(byId("chart"));
  const options = {
    width: byId("chart").clientWidth,
    height: CHART_HEIGHT,
    padding: [26, 14, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    scales: { x: { time: false }, y: { range: [floor - 0.15, ceiling + 0.15] } },
    axes: [
      { ...plainAxis(text), grid: { show: false }, size: 26, space: 130, incrs: [1, 2, 5].flatMap((m) => [1, 10, 100, 1e3, 1e4, 1e5].map((n) => m * n)).sort((a, b) => a - b),
        values: (/** @type {uPlot} */ _, /** @type {number[]} */ ticks) => ticks.map((at) => (values[at] ? layerName(step, values[at].call) : "")) },
      { ...plainAxis(text), size: hasInfinite ? 72 : 54, splits: () => decades.filter((decade) => decade === floor || (ceiling - decade) % every === 0),
        values: (/** @type {uPlot} */ _, /** @type {number[]} */ ticks) => ticks.map(tick) },
    ],
    series: [
      {},
      { show: isPair(), width: 0, fill: faded(fine, 0.14), fillTo: () => floor - 0.15, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }) },
      { stroke: faded(text, values.length > 4000 ? 0.9 : 0.35), width: 1, points: { show: false } },
      dots(fine),
      dots(carried),
    ],
    hooks: {
      draw: [(/** @type {uPlot} */ plot) => drawFindings(plot, found.map((at) => [at, heights[at]]), found.length ? step.calls[addressOf(found[0]).call].name : "")],
      setCursor: [(/** @type {uPlot} */ plot) => {
        const [value, box] = [values[plot.cursor.idx], plot.over.getBoundingClientRect()];
        tip(value && describePoint(step, value), box.left + plot.cursor.left, box.top + plot.cursor.top);
      }],
    },
  };
  const only = (/** @type {boolean} */ wanted) => heights.map((y, at) => (isCarried(values[at]) === wanted ? y : null));
  chart = new uPlot(/** @type {any} */ (options), [[...values.keys()], band, heights, only(false), only(true)], byId("chart"));
  chart.over.addEventListener("click", () => {
    const isNear = (/** @type {number} */ at) => Math.abs(chart.valToPos(at, "x") - chart.cursor.left) < 7;
    if (values[chart.cursor.idx]) go(addressOf(found.find(isNear) ?? chart.cursor.idx), true);
  });
  fill(
    byId("chart-legend"),
    isPair() && swatch(faded(fine, 0.2), "what rounding would explain"),
    element("span", {}, element("b", { style: `color: ${fine}` }, "●"), isPair() ? "within it" : "a tensor"),
    values.some(isCarried) && element("span", {}, element("b", { style: `color: ${carried}` }, "●"), isPair() ? "inherits error" : "holds NaN or inf"),
    found.length > 0 && findingKey(),
    zoomKey(chart),
  );
}

/** @type {(text: string) => void} */
function showNoChart(text) {
  chart?.destroy();
  chart = undefined;
  fill(byId("chart"), notice(text));
  fill(byId("chart-legend"));
}

/** "layers.7" for all inside model.layers.7. @type {(step: Step, call: number) => string} */
function layerName(step, call) {
  const isInModule = (/** @type {Call} */ { class: kind, parent }) => !kind && parent >= 0;
  while (isInModule(step.calls[call])) call = step.calls[call].parent;
  const { name } = step.calls[call];
  return (name.match(/(?:[^.]+\.(?=\d))?[^.]*\d(?=\.|$)/)?.[0] ?? name.split(".").pop()).slice(0, 14);
}

/** @type {(step: Step, value: Value) => string} */
function describePoint(step, { call, slot, level, mark, explained }) {
  const bound = explained > 0 && MARKS[mark].word !== "inherited" ? `; rounding would explain ${levelText(explained)}` : "";
  return `${step.calls[call].name}  ${slot}\n${levelText(level)}${MARKS[mark].word && `, ${MARKS[mark].word}`}${bound}`;
}

/** The first gets a line and its name. @type {(plot: uPlot, points: number[][], name: string) => void} */
function drawFindings(plot, points, name) {
  const { ctx, bbox } = plot;
  const [unit, bad, card] = [devicePixelRatio, themeColour("bad"), themeColour("card")];
  ctx.save();
  points.forEach(([at, height], index) => {
    if (at < plot.scales.x.min || at > plot.scales.x.max) return;
    const [x, y, size] = [plot.valToPos(at, "x", true), plot.valToPos(height, "y", true), (index ? 5 : 8) * unit];
    ctx.fillStyle = bad;
    if (index === 0) {
      ctx.fillRect(x - unit / 2, bbox.top - 6 * unit, unit, bbox.height + 6 * unit);
      Object.assign(ctx, { font: `600 ${12.5 * unit}px system-ui, sans-serif`, textAlign: "center", textBaseline: "bottom" });
      const half = Math.min(ctx.measureText(name).width, ctx.canvas.width) / 2;
      ctx.fillText(name, Math.min(Math.max(x, half), ctx.canvas.width - half), bbox.top - 8 * unit, 2 * half);
    }
    const diamond = new Path2D(`M${x} ${y - size}l${size} ${size}l${-size} ${size}l${-size} ${-size}z`);
    Object.assign(ctx, { strokeStyle: card, lineWidth: 3 * unit });
    ctx.stroke(diamond);
    ctx.fill(diamond);
  });
  ctx.restore();
}
