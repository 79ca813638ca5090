// The mouse and the keyboard. A handler cancels only the keys that it uses.
const [PAN_SHARE, DRAG_PIXELS, WHEEL_PIXELS, LINE_PIXELS, MOST_LOOP_BUTTONS] = [0.2, 3, 400, 30, 4];
let drag = null;

function pointOf(track, event) {
  const { left, top } = track.canvas.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

function hover(track, event) {
  const [found, tip] = [itemAt(track, ...pointOf(track, event)), byId("tip")];
  tip.hidden = !found;
  track.canvas.style.cursor = found?.[0].type ? "pointer" : "";
  if (!found) return;
  showDescription(tip, ...found);
  tip.style.left = "0";
  tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 24)}px`;
  const fitsBelow = event.clientY + 24 + tip.offsetHeight < innerHeight;
  tip.style.top = `${fitsBelow ? event.clientY + 16 : event.clientY - 16 - tip.offsetHeight}px`;
}

// A click chooses a bar, and opens the trip of a loop that it lies on.
function click(track, event) {
  const [x, y] = pointOf(track, event);
  const [item, place] = itemAt(track, x, y) ?? [];
  if (item?.type !== "loop") return choose(item?.type ? item : null, place);
  jump(() => reveal(item, place, tripAt(item, place, toMoment(track, x))));
}

// By itself, the wheel scrolls the page. A pinch on a touchpad comes as the wheel with Ctrl.
function wheel(track, event) {
  const [across, down] = [event.deltaX, event.deltaY].map((delta) => (event.deltaMode ? delta * LINE_PIXELS : delta));
  if (Math.abs(across) <= Math.abs(down) && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  if (Math.abs(across) > Math.abs(down)) pan(across / plot.width);
  else zoom(Math.exp(down / WHEEL_PIXELS), clamp((pointOf(track, event)[0] - plot.left) / plot.width, 0, 1));
}

function listen(track) {
  const on = (type, handle, options) => track.canvas.addEventListener(type, handle, options);
  on("pointerdown", (event) => {
    drag = event.button ? null : { x: event.clientX, hasMoved: false };
    track.canvas.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => {
    if (!drag) return hover(track, event);
    if (!(drag.hasMoved ||= Math.abs(event.clientX - drag.x) > DRAG_PIXELS)) return;
    pan((drag.x - event.clientX) / plot.width);
    drag.x = event.clientX;
  });
  on("pointerup", (event) => {
    if (drag && !drag.hasMoved) click(track, event);
    drag = null;
  });
  on("pointercancel", () => (drag = null));
  on("pointerleave", () => (byId("tip").hidden = true));
  on("dblclick", () => chosen()[0]?.type !== "loop" && zoomToChosen());
  on("wheel", (event) => wheel(track, event), { passive: false });
}

function zoomToChosen() {
  if (view.chosen) jump(() => reveal(...chosen()));
}

// The first or the last bar of one trip, if it has any.
function barOfTrip(loop, place, trip, step) {
  const [body, inside] = loop.callees.length ? enter(loop, place, trip).at(-1) : [loop.sequence, place];
  const bars = loop.callees.length ? body.inTurn : body.inTurn.filter((bar) => bar.loop === loop && bar.within.at(-1) === trip);
  return bars.length ? [bars.at(Math.min(step, 0)), inside] : null;
}

// Among the bars of one run of a sequence. It enters a loop of which a trip is shown, and leaves past either end.
function chooseNeighbour(step) {
  let [item, place, trip] = chosen();
  const inside = item?.type === "loop" && trip !== undefined && barOfTrip(item, place, trip, step);
  if (inside) {
    [item, place] = inside;
  } else if (item?.lane) {
    const { inTurn, caller } = item.sequence;
    const next = inTurn[inTurn.findIndex((each) => each.name === item.name && each.begin === item.begin && each.type === item.type) + step];
    if (next) item = next;
    else if (caller) [item, place] = [caller, placeOf(caller.sequence, place.trips)];
  } else {
    [item, place] = firstInView(item?.track ?? tracks[view.listed]);
  }
  if (!item) return;
  const [begin, end] = extentOf(item, place);
  const start = startOf(item.track);
  if (end < start || begin > start + view.span) pan((begin - start) / view.span - 0.5);
  choose(item, place);
}

function firstInView(track) {
  const [from, grain] = [startOf(track), view.span / plot.width];
  const runs = [...runsBetween(track.entry, STEP, from, from, grain)].reverse();
  const firsts = runs.map(([{ inTurn }, place]) => [inTurn.find((each) => momentOf(place, each.end) > from), place]);
  return firsts.find(([item]) => item) ?? [];
}

const showWholeStep = () => view.span < stepTime && jump(() => show(view.starts, stepTime));

const TIMELINE_KEYS = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: showWholeStep,
  ArrowLeft: () => pan(-PAN_SHARE),
  ArrowRight: () => pan(PAN_SHARE),
  n: () => chooseNeighbour(1),
  p: () => chooseNeighbour(-1),
  Enter: zoomToChosen,
  Escape: () => choose(null),
};

function onKeys(target, handlers) {
  target.addEventListener("keydown", (event) => {
    const isTyping = event.target === byId("search") && event.key.length === 1;
    if (!Object.hasOwn(handlers, event.key) || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    handlers[event.key](event);
  });
}

function addButtons() {
  const clicks = { back: () => history.back(), previous: () => nextMatch(-1), next: () => nextMatch(1), "zoom-in": () => zoom(0.5), "zoom-out": () => zoom(2), fit: showWholeStep };
  for (const [id, handle] of Object.entries(clicks)) byId(id).addEventListener("click", handle);
  if (tracks.length > 1) byId("orders").append(...tracks.map(({ title }, listed) => button(title, () => changeSearch({ listed }))));
  const longest = tracks.at(-1).loops.filter((loop) => loop.trips > 1).sort((a, b) => b.end - b.begin - (a.end - a.begin));
  for (const loop of longest.slice(0, MOST_LOOP_BUTTONS).sort((a, b) => a.depth - b.depth || a.begin - b.begin)) {
    const made = button(withoutTrips(loop.title), () => goTo(loop));
    byId("loops").append(Object.assign(made, { id: `item-${loop.id}`, ariaLabel: `One trip of the ${made.textContent}` }));
  }
  if (longest.length) byId("loops").prepend(element("span", "Show one trip of the", "muted"));
}

// A name in a table of sums searches for what makes up the sum. The lists change height, so the name is kept in view.
function linkSums() {
  for (const cell of document.querySelectorAll(".sums td:first-child")) {
    const name = cell.textContent;
    if (/^\(|^[\d,]+ more$/.test(name)) continue;
    const find = () => {
      const top = cell.getBoundingClientRect().top;
      jump(() => searchForName(name));
      scrollBy(0, cell.getBoundingClientRect().top - top);
    };
    cell.replaceChildren(button(name, find, "link"));
  }
}

// Each table of misses belongs to one measured step.
function linkMisses() {
  const measured = tracks.filter((track) => track.isMeasured);
  document.querySelectorAll(".misses").forEach((table, at) => {
    for (const cell of table.querySelectorAll("td:first-child")) {
      const bar = measured[at].byName.get(cell.textContent) ?? tracks[tracks.indexOf(measured[at]) + 1].byName.get(cell.textContent);
      if (bar) cell.replaceChildren(Object.assign(button(bar.name, () => goTo(bar), "link"), { id: `item-${bar.id}` }));
    }
  });
}

function resize() {
  document.body.style.setProperty("--bar", `${byId("bar").offsetHeight + 6}px`);
  tracks.forEach(layOut);
}

const used = new Set(tracks.flatMap(({ drawn }) => drawn.flatMap(({ lanes }) => [...lanes.values()].flat())).map((bar) => bar.category));
byId("legend").append(...Object.keys(COLOURS).filter((name) => used.has(name)).map((name) => legendKey(name, COLOURS[name])));
tracks.forEach(addTrack);
tracks.forEach(listen);
addButtons();
linkSums();
linkMisses();
onKeys(byId("tracks"), TIMELINE_KEYS);
onKeys(byId("search"), { Enter: (event) => nextMatch(event.shiftKey ? -1 : 1) });
onKeys(document, { "/": () => byId("search").select() });
byId("search").addEventListener("input", () => changeSearch({ query: byId("search").value }));
addEventListener("popstate", (event) => restore(event.state));
addEventListener("beforeunload", save);
resize();
restore(history.state);
// The lists may bring a scroll bar, which narrows the page with no event from the window.
new ResizeObserver(() => {
  resize();
  draw();
}).observe(byId("bar"));
