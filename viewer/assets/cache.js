// A damaged KV cache as a strip of pages, above the strip of the request whose keys it holds.

/** @typedef {{start: number, end: number}} Stretch */

/** A dump does not say how large an engine's pages are. Most are multiples of this. */
const PAGE = 16;
const MOST_PAGES_DRAWN = 96;

/** @type {(stretch: Stretch) => string} */
const stretchText = ({ start, end }) => (end - start > 1 ? `${start}–${end - 1}` : `${start}`);

/** @type {(stretches: Stretch[], pages: Stretch, mark: string) => HTMLElement} */
function pageStrip(stretches, pages, mark) {
  const page = (/** @type {unknown} */ _, /** @type {number} */ at) => {
    const start = (pages.start + at) * PAGE;
    const isMarked = stretches.some((it) => it.start < start + PAGE && start < it.end);
    return element("span", { class: isMarked ? mark : undefined, title: `positions ${stretchText({ start, end: start + PAGE })}` }, `${start}`);
  };
  return element("div", { class: "pages" }, Array.from({ length: pages.end - pages.start }, page));
}

/** They lead up to the last wrong one, or stand around the first if that is too many. @type {(stretches: Stretch[]) => Stretch} */
function pagesToDraw(stretches) {
  const end = Math.ceil(stretches.at(-1).end / PAGE);
  const start = end <= MOST_PAGES_DRAWN ? 0 : Math.max(0, Math.floor(stretches[0].start / PAGE) - 4);
  return { start, end: Math.min(end, start + MOST_PAGES_DRAWN) };
}

/** @type {(cache: Plain) => HTMLElement} */
function cacheSection({ request, positions, wrong_layers, checked_layers, source }) {
  const row = (/** @type {string} */ name, /** @type {string} */ words, /** @type {Stretch[]} */ stretches, /** @type {string} */ mark) => [
    element("p", {}, element("b", {}, name), " ", quiet(words)),
    pageStrip(stretches, pagesToDraw(stretches), mark),
  ];
  const wrong = `is wrong at positions ${positions.map(stretchText).join(", ")}, in ${wrong_layers} of ${checked_layers} layers`;
  return section(
    "cache",
    ["The KV cache ", quiet(`by pages of ${PAGE} positions`)],
    row(request === null ? "The cache" : `request ${request}`, wrong, positions, "wrong"),
    source && row(`request ${source.request}`, `wrote those keys at positions ${stretchText(source.positions)}`, [source.positions], "source"),
  );
}
