// What the differences do to the model's output: impact by position, and harm by module.

const IMPACT_HEIGHT = 170;
/** @type {uPlot | undefined} */
let impactChart;

/** @type {() => void} */
function showOutcome() {
  const positions = overview.impact?.by_position.filter((/** @type {Plain} */ at) => Number.isFinite(at.kl_max)) ?? [];
  const isDrawn = positions.length > 1 && positions.some((/** @type {Plain} */ at) => at.kl_max > 0);
  const [plot, legend] = [element("div", { id: "impact-chart" }), element("div", { class: "legend" })];
  const title = ["How far the output moves, by position ", quiet(`KL in nats${overview.impact?.estimated ? ", estimated" : ""}`)];
  fill(byId("outcome"), isDrawn && section("impact", title, plot, legend), overview.harm.length > 0 && harmSection());
  byId("outcome").hidden = byId("outcome").childElementCount === 0;
  if (isDrawn) drawImpact(plot, legend, positions);
}

/** @type {(box: HTMLElement, legend: HTMLElement, positions: Plain[]) => void} */
function drawImpact(box, legend, positions) {
  const [fine, bad, text] = ["fine", "bad", "quiet"].map(themeColour);
  const describe = (/** @type {Plain} */ { position, kl_mean, kl_max, top1_agreement }) =>
    `position ${position}\nKL ${plainNumber(kl_mean)}, at worst ${plainNumber(kl_max)}${top1_agreement < 1 ? "\nanother token comes first" : ""}`;
  const options = {
    width: box.clientWidth,
    height: IMPACT_HEIGHT,
    legend: { show: false },
    cursor: { y: false, points: { show: false } },
    scales: { x: { time: false }, y: { range: (/** @type {uPlot} */ _, /** @type {number} */ __, /** @type {number} */ most) => [0, 1.1 * most] } },
    axes: [
      { ...plainAxis(text), grid: { show: false }, size: 26, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5] },
      { ...plainAxis(text), size: 58, values: (/** @type {uPlot} */ _, /** @type {number[]} */ ticks) => ticks.map(plainNumber) },
    ],
    series: [{}, { stroke: fine, fill: faded(fine, 0.12), width: 1.5, points: { show: false } }, { paths: () => null, points: { show: true, size: 7, width: 0, fill: bad } }],
    hooks: {
      setCursor: [(/** @type {uPlot} */ plot) => {
        const [at, area] = [positions[plot.cursor.idx], plot.over.getBoundingClientRect()];
        tip(at && describe(at), area.left + plot.cursor.left, area.top + plot.cursor.top);
      }],
    },
  };
  const columns = [positions.map((at) => at.position), positions.map((at) => at.kl_mean), positions.map((at) => (at.top1_agreement < 1 ? at.kl_mean : null))];
  impactChart?.destroy();
  impactChart = new uPlot(/** @type {any} */ (options), /** @type {any} */ (columns), box);
  const differs = positions.some((at) => at.top1_agreement < 1);
  fill(legend, swatch(fine, "mean over the requests"), differs && element("span", {}, element("b", { style: `color: ${bad}` }, "●"), "another token comes first"));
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
