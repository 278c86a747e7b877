// Each request's words, coloured by how far the output moves there.

const TEXTS_AT_FIRST = 6;
let showsAllTexts = false;

/** JSON has NaN and infinity as text, and both are as far off as can be. @type {(moved: number | string) => number} */
const movement = (moved) => (typeof moved === "number" ? moved : Infinity);

/** @type {(moved: number | string) => string} */
const movementText = (moved) => (typeof moved === "number" ? plainNumber(moved) : "NaN or inf");

/** @type {() => void} */
function showTexts() {
  const { texts } = overview;
  byId("texts").hidden = !texts?.shown.length;
  if (byId("texts").hidden) return;
  const isKl = texts.measure === "kl";
  const levels = texts.shown.flatMap((/** @type {Plain} */ text) => text.words.filter((/** @type {Plain} */ word) => word.moved !== null));
  const largest = levels.reduce((/** @type {number} */ most, /** @type {Plain} */ word) => (Number.isFinite(word.moved) ? Math.max(most, word.moved) : most), 0);
  // The scale reaches at least to what would change an answer, so that rounding stays pale.
  const high = Math.max(largest, isKl ? 0.1 : 1);
  const scale = new Scale(high / (isKl ? 1000 : 100), high);
  const shown = showsAllTexts ? texts.shown : texts.shown.slice(0, TEXTS_AT_FIRST);
  const showAll = () => void ((showsAllTexts = true), showTexts());
  const more = texts.count > shown.length && element("p", { class: "quiet" }, `The worst ${shown.length} of ${texts.count.toLocaleString("en")} are shown. `,
    shown.length < texts.shown.length && element("button", { onclick: showAll }, `Show ${texts.shown.length}`));
  const hasNan = levels.some((/** @type {Plain} */ word) => movement(word.moved) === Infinity);
  fill(
    byId("texts"),
    element("h2", {}, isKl ? "The requests, the worst first " : "The answers, the worst first ", quiet(isKl ? "KL of the next token, in nats" : "error of the log-probabilities, in nats")),
    element("ol", {}, shown.map((/** @type {Plain} */ text) => textItem(text, scale, isKl))),
    more,
    element("div", { class: "legend" }, scale.legend(hasNan && "NaN or inf", plainNumber), element("span", {}, element("u", {}, "underlined"), "another token comes first")),
  );
}

/** @type {(text: Plain, scale: Scale, isKl: boolean) => HTMLElement} */
function textItem(text, scale, isKl) {
  const detail = element("div", { class: "choice", hidden: "" });
  const line = element("p", { class: "words" });
  const choose = (/** @type {Plain} */ word, /** @type {HTMLElement} */ chosen) => {
    line.querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
    chosen.setAttribute("aria-pressed", "true");
    detail.hidden = false;
    fill(detail, choiceOf(word, isKl));
  };
  const item = (/** @type {Plain} */ word, /** @type {number} */ at) => {
    const skipped = word.position - (text.words[at - 1]?.position ?? -1) - 1;
    return [skipped > 0 && element("span", { class: "skipped" }, `${skipped.toLocaleString("en")} tokens`), wordElement(word, scale, choose)];
  };
  fill(line, text.words.map(item));
  const heading = element("h3", {}, isKl ? `request ${text.name} ` : `${text.name} `, quiet(`${isKl ? "at worst" : "typically"} ${movementText(text.worst)}`));
  return element("li", {}, heading, line, detail);
}

/** @type {(word: Plain, scale: Scale, choose: (word: Plain, chosen: HTMLElement) => void) => HTMLElement} */
function wordElement(word, scale, choose) {
  const shown = word.text === null ? String(word.position) : word.text.replaceAll("\n", "↵") || "·";
  const kind = word.text === null ? "position" : "";
  if (word.moved === null) return element("span", { class: kind }, shown);
  const colour = scale.colour(movement(word.moved));
  const isDark = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] < 140;
  const differs = word.likeliest && word.likeliest.target[0]?.word !== word.likeliest.golden[0]?.word;
  const made = element("span", {
    class: `${kind} ${differs ? "differs" : ""}`,
    role: "button",
    tabindex: "0",
    title: `position ${word.position}: ${movementText(word.moved)}`,
    style: `background: ${css(colour)}; color: ${isDark ? "#fff" : "#111"}`,
    onclick: () => choose(word, made),
    onkeydown: (/** @type {KeyboardEvent} */ event) => void (event.key === "Enter" && choose(word, made)),
  }, shown);
  return made;
}

/** @type {(word: Plain, isKl: boolean) => Child[]} */
function choiceOf(word, isKl) {
  const cells = (/** @type {Plain | undefined} */ candidate) =>
    candidate ? [element("code", {}, JSON.stringify(candidate.word)), typeof candidate.logprob === "number" ? plainNumber(Math.exp(candidate.logprob)) : "NaN"] : ["", ""];
  const { target = [], golden = [] } = word.likeliest ?? {};
  const rows = Array.from({ length: Math.max(target.length, golden.length) }, (_, at) => [String(at + 1), ...cells(target[at]), ...cells(golden[at])]);
  const [rank, step] = word.step ?? [];
  // The first fault of that step is the cause of what its logits do, and a step with none inherits from an earlier one.
  const faults = overview.findings.filter((/** @type {Link} */ link) => word.step && link.at.step <= step);
  const fault = faults.find((/** @type {Link} */ link) => link.at.step === step) ?? faults[0];
  const way = word.step && (fault ? [" · ", linkTo(fault.at, {}, `go to ${fault.text}, in step ${fault.at.step}`)] : [" · ", linkTo({ rank, step }, {}, `go to step ${step}`)]);
  return [
    element("p", {}, `At position ${word.position} ${isKl ? "the KL is" : "they are off by"} ${movementText(word.moved)}`, way),
    rows.length > 0 && grid(["", isKl ? "target's next" : "target", "probability", isKl ? "golden run's next" : "golden run", "probability"], rows),
  ];
}
