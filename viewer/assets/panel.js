// The panel of one op: its inputs, weights and outputs, and a close look at one of them.

const STATISTICS = ["min", "max", "mean", "norm", "special values"];

/** @type {(step: Step, at: Address) => Promise<void>} */
async function showPanel(step, at) {
  const { name, class: kind, mark, repeat } = step.calls[at.call];
  const tag = MARKS[mark].word && element("span", { class: "tag", style: markStyle(mark) }, MARKS[mark].word);
  const title = element("h2", {}, name, " ", quiet(kind), tag);
  const panel = await loadPanel(at).catch((error) => error);
  if (at !== current) return;
  if (panel instanceof Error) return fill(byId("panel"), title, element("br"), notice(panel.message));

  const roles = isPair() ? ["target", "golden"] : ["value"];
  const when = `step ${at.step}${overview.heat.length > 1 ? `, rank ${at.rank}` : ""}${repeat ? `, call ${repeat}` : ""}`;
  const ending = (/** @type {string | null} */ text, /** @type {number} */ side) =>
    text && element("p", { style: "color: var(--bad)" }, isPair() ? `In the ${roles[side]} run: ${text}` : text);
  const detail = element("div", { id: "detail" });
  /** @type {Map<Plain, HTMLElement>} */
  const buttons = new Map();
  const choose = (/** @type {Plain} */ card) => {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", String(other === card)));
    return showDetail(detail, { ...at, value: card.value }, card, roles);
  };
  const button = (/** @type {Plain} */ card) => {
    const onclick = () => {
      at.value = card.value;
      at.weight = panel.weights.includes(card) ? card.label : null;
      history.replaceState(null, "", fragmentOf(at, step));
      choose(card);
    };
    return buttons.set(card, element("button", { class: "card", onclick }, cardLines(card))).get(card);
  };
  const column = (/** @type {string} */ heading, /** @type {Plain[]} */ cards) =>
    element("div", {}, element("h3", {}, heading), cards.length ? cards.map(button) : quiet("none recorded"));
  fill(
    byId("panel"),
    title,
    element("p", { class: "quiet" }, when, panel.source && [" · ", element("code", { id: "source" }, panel.source)]),
    panel.endings.map(ending),
    element("div", { class: "columns" }, column("Inputs", panel.inputs), column("Weights", panel.weights), column("Outputs", panel.outputs)),
    detail,
  );
  /** @type {Plain[]} */
  const cards = [...panel.outputs, ...panel.inputs];
  const named = panel.weights.find((/** @type {Plain} */ card) => card.label === at.weight) ?? cards.find((card) => card.value === at.value);
  const chosen = named ?? cards.find((card) => isFinding(card.mark)) ?? cards.find((card) => card.picture !== null);
  detail.hidden = !chosen;
  if (chosen) await choose(chosen);
}

/** @type {(card: Plain) => Child[]} */
function cardLines({ label, mark, level, sides }) {
  const { word, sign } = MARKS[mark];
  const size = readLevel(level) > 0 ? levelText(readLevel(level)) : "";
  const texts = sides.map((/** @type {Plain | null} */ side) => side?.text ?? "absent");
  const state = element("span", { style: markStyle(mark), title: word }, `${size || word} ${sign}`);
  return [element("b", {}, label, state), quiet(texts[0]), texts.at(-1) !== texts[0] && quiet(`golden: ${texts[1]}`)];
}

/** @type {(box: HTMLElement, at: Address, card: Plain, allRoles: string[]) => Promise<void>} */
async function showDetail(box, at, card, allRoles) {
  box.hidden = false;
  /** @type {Plain[]} */
  const sides = card.sides.filter(Boolean);
  const roles = allRoles.filter((_, side) => card.sides[side]);
  const statistics = sides.some((side) => side.stats) ? STATISTICS.map((name, row) => [name, ...sides.map((side) => side.stats?.[row])]) : [];
  const heading = element("h3", { class: "wide", style: "margin: 0 0 -8px; font-size: 15px" }, card.label, " ", quiet(MARKS[card.mark].word));
  const figures = [
    card.facts.length > 0 && element("div", { id: "metrics" }, element("h3", {}, "Metrics"), grid(null, card.facts)),
    element("div", {}, element("h3", {}, "Statistics ", quiet(card.statistics_of)), grid(["", ...roles], [["recorded as", ...sides.map((side) => side.text)], ...statistics])),
  ];
  fill(box, heading, figures);
  if (card.picture === null) return;
  const picture = await load("picture", at, card.picture).catch((error) => error);
  if (!heading.isConnected) return;
  if (picture instanceof Error) return box.append(element("div", { class: "wide" }, notice(picture.message)));

  const reader = isServed && picture.has_elements && !overview.is_redacted ? sliceReader(at, roles) : null;
  const plot = picture.histogram && element("div", { id: "histogram" });
  const why = overview.is_redacted ? "Values are left out of this report." : picture.lack;
  fill(
    box,
    heading,
    picture.map && mapFigure(picture.map, roles.length > 1, reader?.pick),
    figures,
    plot,
    picture.worst.length > 0 && worstTable(picture.worst, roles),
    reader?.box,
    why && element("div", { class: "wide" }, notice(withCode(why))),
  );
  if (plot) drawHistogram(plot, picture.histogram, roles);
}
