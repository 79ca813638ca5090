// Finds bars, waits, buffers and rewrites. What does not match is dimmed in the timeline and left out of the lists.
let matches = []; // in the listed track
let isDimming = false;
let isMatch = () => true;

const wanted = () => view.query.trim().toLowerCase().replace(/^%/, "");

// A transfer and the wait for it are found by the same words, so that the list of waits and the timeline agree.
function wordsOf(item) {
  const { label, wait, rewrite, title, words } = item.transfer ?? item;
  const waited = wait ? [...Object.keys(wait.shares), wait.detail, wait.source, wait.inFunction] : [];
  return (item.searched ??= [words, label?.words, title, rewrite?.kind, ...waited].join("\n").toLowerCase());
}

// `model.py:7` is not a part of `model.py:70`.
function matcher(text) {
  const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(/:\d+$/.test(text) ? `${escaped}(?!\\d)` : escaped);
  return text ? (item) => pattern.test(wordsOf(item)) : () => true;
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
  isMatch = matcher(wanted());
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
  Object.assign(view, changes, { matchAt: -1 });
  search();
  choose(null);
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
