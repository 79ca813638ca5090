// Changes `view`, and keeps the drawing, the controls and the browser's history in agreement with it.
const SAVE_DELAY_MS = 200; // browsers ration changes to the history
let jumps = 0; // that lie behind this entry of the history
let saveTimer = null;

const chosen = () => (view.chosen ? [items[view.chosen.id], view.chosen.place, view.chosen.trip] : []);

// An item as another track has it: the same instruction in the same trips.
function counterpart(track, item, place) {
  if (!item || item.track === track) return item && [item, place];
  const trips = item.within ?? place.trips;
  const same = item.type === "buffer" ? track.buffers.find((each) => each.name === item.name) : (track.byRun?.get(runName(item.name, trips)) ?? track.byName.get(item.name));
  return same && [same, placeOf(same.sequence, trips)];
}

function describe(item, place) {
  if (item.peak) return [`The peak: ${formatSize(item.peak.live)} of temporaries alive`, item.peak.heading];
  if (!item.type) return [`${formatSize(place.held + item.bytes)} of temporaries alive`];
  if (item.type === "rewrite") return [`${item.kind} of ${item.name}`, `${formatSize(item.bytes)}, ${item.detail}`, item.source];
  const { label = item, rewrite } = item;
  const wait = (item.transfer ?? item).wait;
  const loop = item.loop ?? item.sequence.caller;
  const trip = loop && `trip ${(item.within ?? place.trips).at(-1) + 1} of ${loop.trips} in the ${withoutTrips(item.sequence.title || loop.title)}`;
  const timing = listed(`${formatTime(item.end - item.begin)}, from ${formatTime(momentOf(place, item.begin), 3)}`, trip);
  const terms = listed(label.pass, label.axis, label.layer);
  if (item.type === "buffer") return [item.name, `${formatSize(item.bytes)}, ${item.shape}`, `alive for ${timing}`, `last used by ${item.lastUser}`, terms, item.source];
  if (item.type === "loop") return [item.title, timing, `${formatTime(tripTime(item))} a trip`, item.name];
  return [
    item.type === "pause" ? `Waiting for ${item.name}` : item.name,
    timing,
    Object.hasOwn(item.track.notes, item.name) && item.track.notes[item.name],
    wait && `${wait.reason}: ${wait.detail}`,
    rewrite && `added by the ${rewrite.kind} of ${rewrite.name}`,
    [label.kind, label.detail].filter(Boolean).join(": "),
    terms,
    wait ? `${wait.sourceNote} ${wait.source}`.trim() : label.source,
    label.opName,
  ];
}

function showDescription(box, item, place) {
  box.replaceChildren(...(item ? describe(item, place) : []).filter(Boolean).map((line) => element("div", line)));
}

function draw() {
  byId("span").textContent = `${formatTime(view.span)} shown`;
  byId("tip").hidden = true;
  tracks.forEach(drawTrack);
  clearTimeout(saveTimer);
  saveTimer = setTimeout(save, SAVE_DELAY_MS);
}

function save() {
  clearTimeout(saveTimer);
  history.replaceState({ view, jumps, build: items.length + stepTime, focus: document.activeElement?.id }, "");
}

function show(starts, span) {
  view.span = clamp(span, SHORTEST_SPAN, stepTime);
  view.starts = starts.map((start) => clamp(start, 0, stepTime - view.span));
  draw();
}

// `share` is how far across the plot the moment lies that stays in its place.
function zoom(factor, share = 0.5) {
  const span = clamp(view.span * factor, SHORTEST_SPAN, stepTime);
  show(view.starts.map((start) => start + share * (view.span - span)), span);
}

const pan = (share) => show(view.starts.map((start) => start + share * view.span), view.span);

// `trip` is the one of a loop that is shown.
function choose(item, place, trip) {
  view.chosen = item ? { id: item.id, place, trip } : null;
  showDescription(byId("chosen"), item, place);
  document.body.style.setProperty("--chosen", `${byId("chosen").offsetHeight}px`);
  light();
  draw();
}

// Makes a change that Back undoes.
function jump(change) {
  save();
  jumps += 1;
  history.pushState(null, "");
  change();
  byId("back").disabled = false;
  save();
}

// The moments to show for an item: a wait with its transfer, or one trip of a loop.
function surroundings(item, place, trip) {
  if (item.type === "loop") return [tripBegin(item, place, trip), tripBegin(item, place, trip + 1)];
  const [begin, end] = extentOf(item, place);
  const first = item.transfer ? Math.min(begin, extentOf(item.transfer, place)[0]) : begin;
  const margin = Math.max((end - first) * (item.lane ? 3 : 0.1), 10 * SHORTEST_SPAN);
  return [first - margin, end + margin];
}

// Zooms to an item, and lines up its counterparts with it. A track that has none shows the same share of its step.
function reveal(item, place = placeOf(item.sequence ?? item.track.entry), trip = 0) {
  const [begin, end] = surroundings(item, place, trip);
  const found = tracks.map((track) => (item.type === "rewrite" && track !== item.track ? null : counterpart(track, item, place)));
  const trips = found.map((each) => (each?.[0].type === "loop" ? surroundings(...each, trip) : null));
  const anchor = extentOf(item.transfer ?? item, place)[0];
  const starts = tracks.map((track, at) => {
    if (track === item.track) return begin;
    if (trips[at]) return trips[at][0];
    return found[at] ? begin + extentOf(...found[at])[0] - anchor : (begin * track.entry.time) / (item.track.entry.time || 1);
  });
  show(starts, Math.max(end - begin, ...trips.map((each) => (each ? each[1] - each[0] : 0))));
  choose(item, place, trip);
}

// As much of it as fits, and at least this track.
function scrollToTimeline(track) {
  for (const each of [tracks.at(-1).canvas.parentElement, byId("timeline").firstElementChild, track.canvas.parentElement]) each.scrollIntoView({ block: "nearest" });
}

// From a list. The timeline takes the focus, so that its keys work at once.
function goTo(item, place) {
  jump(() => {
    reveal(item, place);
    byId("tracks").focus({ preventScroll: true });
    scrollToTimeline(item.track);
  });
}

// A state of another page that had the same address, such as an earlier run's, is not taken.
function restore(state) {
  const isOwn = state?.build === items.length + stepTime;
  if (isOwn) Object.assign(view, state.view);
  jumps = isOwn ? state.jumps : 0;
  byId("back").disabled = !jumps;
  byId("search").value = view.query;
  search();
  choose(...chosen());
  if (isOwn) byId(state.focus)?.focus({ preventScroll: true });
}
