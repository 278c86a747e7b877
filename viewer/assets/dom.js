// Builds elements. Text always goes in as text nodes, so no name from a dump can become markup.
"use strict";

/** @typedef {Node | string | false | null | undefined | Child[]} Child */

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);

/** @type {(children: Child[]) => (Node | string)[]} */
const present = (children) => /** @type {any[]} */ (children).flat(Infinity).filter((child) => child || child === "0");

/** @type {(tag: string, properties?: Record<string, any>, ...children: Child[]) => any} */
function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== undefined) made.setAttribute(name, value);
  }
  made.append(...present(children));
  return made;
}

/** @type {(parent: Element, ...children: Child[]) => void} */
const fill = (parent, ...children) => parent.replaceChildren(...present(children));

/** @type {(...text: Child[]) => HTMLElement} */
const quiet = (...text) => element("span", { class: "quiet" }, text);

/** @type {(text: Child) => HTMLElement} */
const notice = (text) => element("p", { class: "notice" }, text);

/** Each row's first cell is its heading. @type {(head: Child[] | null, rows: Child[][]) => HTMLTableElement} */
function grid(head, rows) {
  const row = (/** @type {Child[]} */ cells) => element("tr", {}, cells.map((cell, at) => element(at ? "td" : "th", {}, cell)));
  const top = head && element("thead", {}, element("tr", {}, head.map((cell) => element("th", {}, cell))));
  return element("table", {}, top, element("tbody", {}, rows.map(row)));
}

/** Hides the tip if there is no text. @type {(text?: string, x?: number, y?: number) => void} */
function tip(text, x = 0, y = 0) {
  const box = byId("tip");
  box.hidden = !text;
  if (!text) return;
  box.textContent = text;
  box.style.left = "0";
  box.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - box.offsetWidth - 20))}px`;
  box.style.top = `${y + box.offsetHeight + 24 > innerHeight ? y - box.offsetHeight - 10 : y + 16}px`;
}

/** A style variable's colour in the current theme, for canvases. @type {(name: string) => string} */
function themeColour(name) {
  const sample = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
  const colour = getComputedStyle(sample).color;
  sample.remove();
  return colour;
}

/** @type {(colour: string, opacity: number) => string} */
const faded = (colour, opacity) => colour.replace(")", `, ${opacity})`);
