// What the differences do to the model's output: impact by position, and harm by module.

const IMPACT_HEIGHT = 170;
/** @type {uPlot | undefined} */
let impactChart;

/** @type {() => void} */
function showOutcome() {
  const positions = overview.impact?.by_position ?? [];
  const isDrawn = positions.length > 1 && positions.some((/** @type {Plain} */ at) => movement(at.kl_max) > 0);
  const [plot, legend] = [element("div", { id: "impact-chart" }), element("div", { class: "legend" })];
  const title = ["How far the output moves, by position ", quiet(`KL in nats${overview.impact?.estimated ? ", estimated" : ""}`)];
  fill(byId("outcome"), overview.cache && cacheSection(overview.cache), isDrawn && section("impact", title, plot, legend), overview.harm.length > 0 && harmSection());
  byId("outcome").hidden = byId("outcome").childElementCount === 0;
  if (isDrawn) drawImpact(plot, legend, positions);
}

/** @type {(box: HTMLElement, legend: HTMLElement, positions: Plain[]) => void} */
function drawImpact(box, legend, positions) {
  const [fine, bad, text] = ["fine", "bad", "quiet"].map(themeColour);
  const isFinite = (/** @type {Plain} */ at) => movement(at.kl_max) < Infinity;
  const most = Math.max(...positions.filter(isFinite).map((at) => at.kl_max), 0) || 1;
  const describe = (/** @type {Plain} */ { position, first_position, last_position, kl_mean, kl_max, top1_agreement }) => [
    `position ${position}`,
    `KL ${movementText(kl_max)}`,
    kl_mean !== kl_max && `${movementText(kl_mean)} on average over ${first_position < last_position ? `positions ${first_position}–${last_position}` : "the requests"}`,
    top1_agreement < 1 && "another token comes first",
  ].filter(Boolean).join("\n");
  const dots = (/** @type {string} */ fill) => ({ paths: () => null, points: { show: true, size: 7, width: 0, fill } });
  const options = {
    width: box.clientWidth,
    height: IMPACT_HEIGHT,
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    scales: { x: { time: false }, y: { range: [0, 1.1 * most] } },
    axes: [
      { ...plainAxis(text), grid: { show: false }, size: 26, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5] },
      { ...plainAxis(text), size: 58, values: (/** @type {uPlot} */ _, /** @type {number[]} */ ticks) => ticks.map(plainNumber) },
    ],
    series: [{}, { stroke: fine, fill: faded(fine, 0.12), width: 1.5, points: { show: false } }, dots(bad), dots(css(BEYOND_SCALE))],
    hooks: {
      setCursor: [(/** @type {uPlot} */ plot) => {
        const [at, area] = [positions[plot.cursor.idx], plot.over.getBoundingClientRect()];
        tip(at && describe(at), area.left + plot.cursor.left, area.top + plot.cursor.top);
      }],
    },
  };
  const column = (/** @type {(at: Plain) => number | false} */ height) => positions.map(height).map((it) => (it === false ? null : it));
  const worst = column((at) => isFinite(at) && at.kl_max);
  const otherTokens = column((at) => isFinite(at) && at.top1_agreement < 1 && at.kl_max);
  const nonFinite = column((at) => !isFinite(at) && 1.05 * most);
  impactChart?.destroy();
  impactChart = new uPlot(/** @type {any} */ (options), /** @type {any} */ ([column((at) => at.position), worst, otherTokens, nonFinite]), box);
  const key = (/** @type {number[]} */ heights, /** @type {string} */ colour, /** @type {string} */ words) =>
    heights.some((it) => it !== null) && element("span", {}, element("b", { style: `color: ${colour}` }, "●"), words);
  fill(legend, swatch(fine, "the worst request"), key(otherTokens, bad, "another token comes first"), key(nonFinite, css(BEYOND_SCALE), "NaN or inf"), zoomKey(impactChart));
}

/** @type {() => HTMLElement} */
function harmSection() {
  const row = (/** @type {Plain} */ { module, at, error, kl }) => [
    at ? linkTo(at, {}, module) : module,
    levelText(error),
    plainNumber(kl),
    element("i", { class: "bar", style: `width: ${(100 * kl) / overview.harm[0].kl}%` }),
  ];
  const table = grid(["module", "own error", "KL", ""], overview.harm.map(row));
  return section("harm", "Which modules do the harm", element("p", { class: "quiet" }, overview.harm_sentence), table);
}
