// Text and elements. Names reach the page only as textContent.
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(Math.min(value, high), low);
const counted = (count, noun) => (count === 1 ? `1 ${noun}` : `${count.toLocaleString("en")} ${noun}s`);
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const withoutTrips = (title) => title.split(",")[0];
const withoutFolders = (source) => source.replace(/^.*[/\\]/, "");

function element(name, text = "", className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

function button(text, onClick, className = "") {
  const made = Object.assign(element("button", text, className), { type: "button" });
  made.addEventListener("click", onClick);
  return made;
}

function legendKey(text, colour, className = "") {
  const [key, swatch] = [element("span", text), element("i", "", className)];
  swatch.style.background = colour;
  key.prepend(swatch);
  return key;
}

// As in the tables around it; or with up to `most` decimals, and no trailing zeros.
function formatTime(ns, most) {
  const [scale, unit, usual] = ns >= 1e6 ? [1e6, "ms", 2] : [1e3, "us", 1];
  const digits = { minimumFractionDigits: most ? 0 : usual, maximumFractionDigits: most ?? usual };
  return `${(ns / scale).toLocaleString("en", digits)} ${unit}`;
}

function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return power ? `${(bytes / 1000 ** power).toFixed(2)} ${" kMGT"[power]}B` : `${bytes} B`;
}
