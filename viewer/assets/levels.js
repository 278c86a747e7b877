// How marks and levels of error read and look.

/** In the order of Rust's `Mark`. */
const MARKS = [
  { word: "", sign: "", colour: "quiet" },
  { word: "not compared", sign: "–", colour: "quiet" },
  { word: "identical", sign: "=", colour: "quiet" },
  { word: "rounding", sign: "≈", colour: "fine" },
  { word: "spike", sign: "↑", colour: "fine" },
  { word: "unmatched", sign: "≠", colour: "other" },
  { word: "not recorded", sign: "?", colour: "other" },
  { word: "inherited", sign: "↳", colour: "warn" },
  { word: "non-finite", sign: "∞", colour: "warn" },
  { word: "on the path", sign: "◆", colour: "bad" },
  { word: "finding", sign: "◆", colour: "bad" },
  { word: "made error", sign: "◆", colour: "bad" },
];

/** @type {(word: string) => number} */
const markOf = (word) => MARKS.findIndex((mark) => mark.word === word);

/** @type {(mark: number) => boolean} */
const isFinding = (mark) => MARKS[mark].colour === "bad";

/** @type {(mark: number) => string} */
const markStyle = (mark) => `color: var(--${MARKS[mark].colour})`;

/** NaN where there is none. @type {(stored: number) => number} */
const readLevel = (stored) => (stored === -1 ? NaN : stored === -2 ? Infinity : stored);

/** @type {(value: number) => string} */
function plainNumber(value) {
  const isPlain = value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 1e5);
  return isPlain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace(".0e", "e").replace("+", "");
}

/** A relative error, or with one dump a magnitude. @type {(level: number) => string} */
function levelText(level) {
  if (Number.isNaN(level)) return "";
  if (level === Infinity) return isPair() ? "differs" : "NaN or inf";
  if (!isPair() || level < 0.001) return plainNumber(level);
  return level >= 10 ? `${plainNumber(level)}x` : `${Number((level * 100).toPrecision(level < 1 ? 2 : 3))}%`;
}

/** Lightness runs one way along each, so they read the same in any colour vision. */
const RAMPS = {
  light: [[238, 244, 248], [176, 212, 232], [88, 156, 204], [60, 76, 160], [48, 16, 80]],
  dark: [[30, 38, 54], [38, 78, 122], [58, 140, 170], [160, 208, 160], [255, 240, 130]],
};
const BEYOND_SCALE = [204, 61, 153];

/** @type {() => "light" | "dark"} */
function theme() {
  const chosen = /** @type {"light" | "dark" | undefined} */ (document.documentElement.dataset.theme);
  return chosen ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}

/** @type {(colour: number[]) => string} */
const css = (colour) => `rgb(${colour.map(Math.round).join(", ")})`;

/** Colours for levels on a log scale, at least 1.5 decades wide so that even noise does not look like a pattern. */
class Scale {
  /** @param {number} low @param {number} high */
  constructor(low, high) {
    this.low = low > 0 && low < Infinity ? low : 1e-8;
    this.high = Math.max(high, this.low * 30);
    this.ramp = RAMPS[theme()];
  }

  /** @type {(level: number) => number[]} */
  colour(level) {
    if (level === Infinity) return BEYOND_SCALE;
    const along = Math.min(Math.max(Math.log(level / this.low) / Math.log(this.high / this.low), 0), 1) * (this.ramp.length - 1);
    const from = Math.min(Math.floor(along), this.ramp.length - 2);
    return this.ramp[from].map((part, at) => part + (this.ramp[from + 1][at] - part) * (along - from));
  }

  /** @type {(beyond: string | false, text?: (level: number) => string) => Child[]} */
  legend(beyond, text = levelText) {
    const ramp = element("i", { class: "ramp", style: `background: linear-gradient(90deg, ${this.ramp.map(css).join(", ")})` });
    return [element("span", {}, `≤ ${text(this.low)}`, ramp, text(this.high)), beyond && swatch(css(BEYOND_SCALE), beyond)];
  }
}

/** @type {(colour: string, text: string) => HTMLElement} */
const swatch = (colour, text) => element("span", {}, element("i", { class: "swatch", style: `background: ${colour}` }), text);

/** @type {() => HTMLElement} */
function findingKey() {
  const words = { compare: "makes error", check: "finding", trace: "on the path" };
  return element("span", {}, element("i", { class: "diamond" }), words[/** @type {"check"} */ (overview.command)]);
}
