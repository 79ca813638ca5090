// Finds bars, waits, buffers and rewrites. What does not match is dimmed in the timeline and left out of the lists.
let matches = []; // in the listed track
let isDimming = false;
let isMatch = () => true;

const isQuoted = () => /^".+"$/.test(view.query.trim());
const wanted = () => view.query.trim().toLowerCase().replace(/^"(.+)"$/, "$1").replace(/^%/, "");

// A transfer and the wait for it are found by the same words, so that the list of waits and the timeline agree.
function wordsOf(item) {
  const { label, wait, rewrite, title, words, layers = wait?.layers ?? [] } = item.transfer ?? item;
  const waited = wait ? [...Object.keys(wait.shares), wait.detail, wait.source, wait.inFunction] : [];
  return (item.searched ??= [words, label?.words, title, rewrite?.kind, ...waited, ...layers.map(([name]) => name)].join("\n").toLowerCase());
}

// A star stands for a number, as in the tables' `layer_*/mlp`.
const asPattern = (text) => text.replace(/[\\^$.+?()[\]{}|]/g, "\\$&").replaceAll("*", "(?:\\d+|\\*)");
const termsOf = (item) => [(item.label ?? item).axis, (item.label ?? item).pass].map((term) => term?.toLowerCase());
const TERMS = new Set(items.flatMap(termsOf));

// All that an item is summed under.
function namesOf(item) {
  const { wait, label = item, layers = wait?.layers ?? [[label.layer]] } = item.transfer ?? item;
  return [item.name, label.axis, label.pass, ...Object.keys(wait?.shares ?? {}), ...layers.map(([name]) => name)];
}

// The axis `tp` is not a part of `output`, nor is `model.py:7` a part of `model.py:70`. Quotes ask for a whole name.
function matcher(text, isWhole) {
  if (!text) return () => true;
  const whole = new RegExp(`^${asPattern(text)}$`, "i");
  if (isWhole) return (item) => namesOf(item).some((name) => whole.test(name ?? ""));
  if (TERMS.has(text)) return (item) => termsOf(item).includes(text) || item.name.toLowerCase() === text;
  const pattern = new RegExp(asPattern(text) + (/:\d+$/.test(text) ? "(?!\\d)" : ""));
  return (item) => pattern.test(wordsOf(item));
}

// How much of a wait or a buffer belongs to the parameter or layer that is searched for.
function shareOfLayer({ layers }) {
  const whole = new RegExp(`^${asPattern(wanted())}$`, "i");
  return layers.reduce((total, [name, share]) => total + (whole.test(name) ? share : 0), 0);
}

// An exact name comes first, and the rest in the order of time. A name that is there several times counts once.
function matchesIn(track) {
  const bars = track.drawn.flatMap((sequence) => sequence.bars).map((bar) => bar.pause ?? bar);
  const places = new Map(track.drawn.map((sequence) => [sequence, placeOf(sequence)]));
  const isExact = ({ name, label }) => [name, label?.done].some((each) => each?.toLowerCase() === wanted());
  const byName = Map.groupBy([...bars, ...track.buffers, ...track.rewrites].filter(isMatch), (item) => item.name);
  const timed = [...byName.values()].map(([item]) => ({ item, begin: extentOf(item, places.get(item.sequence) ?? STEP)[0] }));
  const inTime = timed.sort((a, b) => a.begin - b.begin).map(({ item }) => item);
  return [...inTime.filter(isExact), ...inTime.filter((item) => !isExact(item))];
}

// A chosen rewrite shows its own instructions, whatever the search.
function light() {
  const [item] = chosen();
  const isLit = item?.type === "rewrite" ? (each) => each.rewrite === item || each.name === item.name : isMatch;
  isDimming = item?.type === "rewrite" || wanted() !== "";
  for (const each of items) each.isLit = isLit(each);
}

function search() {
  isMatch = matcher(wanted(), isQuoted());
  matches = wanted() ? matchesIn(tracks[view.listed]) : [];
  showMatchCount();
  showLists();
}

function showMatchCount() {
  const count = matches.length.toLocaleString("en");
  byId("matches").textContent = !wanted() ? "" : view.matchAt < 0 ? `${count} found` : `${view.matchAt + 1} of ${count}`;
  byId("previous").disabled = byId("next").disabled = !matches.length;
}

function changeSearch(changes) {
  document.body.style.minHeight = `${scrollY + innerHeight}px`; // shorter lists would pull the page up
  Object.assign(view, changes, { matchAt: -1 });
  search();
  choose(null);
}

// In quotes only if it is also a part of another name.
function searchForName(name) {
  const [loosely, wholly] = [false, true].map((isWhole) => matcher(name.toLowerCase(), isWhole));
  const isPart = items.some((item) => (item.wait || item.type === "buffer") && loosely(item) && !wholly(item));
  changeSearch({ query: (byId("search").value = isPart ? `"${name}"` : name) });
}

// Back returns to where the first match was sought from.
function nextMatch(step) {
  if (!matches.length) return;
  const move = () => {
    view.matchAt = view.matchAt < 0 && step < 0 ? matches.length - 1 : (view.matchAt + step + matches.length) % matches.length;
    showMatchCount();
    reveal(matches[view.matchAt]);
    scrollToTimeline(tracks[view.listed]);
  };
  if (view.matchAt < 0) jump(move);
  else move();
}
