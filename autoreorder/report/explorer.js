// Zoom, hover, search, loop bodies and the table of waits. Names reach the page only as textContent.
const byId = (id) => document.getElementById(id);
const listing = { order: data.orders.at(-1), count: 12 };
const SHORTEST_SPAN = 200;
let matches = [];
let matchAt = -1;

function element(name, text, className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

const wholeTime = () => Math.max(...runsInView().map((run) => run.time), SHORTEST_SPAN);

function show(from, to) {
  const span = Math.min(Math.max(to - from, SHORTEST_SPAN), wholeTime());
  view.from = Math.min(Math.max(from, 0), wholeTime() - span);
  view.to = view.from + span;
  byId("span").textContent = `${formatTime(span)} shown`;
  draw();
}

function zoom(factor, around = (view.from + view.to) / 2) {
  const kept = Math.max(factor, SHORTEST_SPAN / (view.to - view.from));
  show(around - (around - view.from) * kept, around + (view.to - around) * kept);
}

function openRegion(region) {
  view.region = region;
  byId("region").value = region;
  byId("up").hidden = region === entry;
  byId("tip").hidden = true;
  const used = new Set(runsInView().flatMap((run) => [...run.lanes.flat(), ...run.pauses].map((bar) => bar.category)));
  byId("legend").replaceChildren(...Object.keys(COLOURS).filter((name) => used.has(name)).map((name) => {
    const key = element("span", name);
    key.prepend(Object.assign(element("i", ""), { style: `background: ${COLOURS[name]}` }));
    return key;
  }));
  layOut();
  show(0, Infinity);
}

function reveal(region, label) {
  if (region !== view.region) openRegion(region);
  const run = listing.order.regions[region];
  const { begin, end } = run.lanes.flat().find((bar) => bar.label === label);
  view.chosen = label;
  const margin = Math.max(3 * (end - begin), 20 * SHORTEST_SPAN);
  show(begin - margin, end + margin);
}

function describe(span) {
  if (!span.label) return [`${formatSize(span.bytes)} of temporaries`];
  const { label, wait } = span;
  const timing = `${formatTime(span.end - span.begin)}, from ${formatTime(span.begin, 3)}`;
  return [
    span.category === "exposed wait" ? `Waiting for ${label.name}` : label.name,
    timing,
    wait && `${wait.reason}: ${wait.detail}`,
    [label.kind, label.detail].filter(Boolean).join(": "),
    label.source || wait?.source,
    label.opName,
    label.callees && `Runs its body ${label.trips} times. Click to open it.`,
  ];
}

function spanUnder(event) {
  const { left, top } = canvas.getBoundingClientRect();
  return spanAt(event.clientX - left, event.clientY - top);
}

function hover(event) {
  const [span, tip] = [spanUnder(event), byId("tip")];
  tip.hidden = !span;
  canvas.style.cursor = span?.body === undefined ? "" : "pointer";
  if (!span) return;
  tip.replaceChildren(...[...new Set(describe(span))].filter(Boolean).map((line) => element("div", line)));
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  [matches, matchAt, view.isSearching] = [[], -1, wanted !== ""];
  for (let region = entry; region >= 0; region--) {
    for (const label of Object.values(data.regions[region].labels)) {
      label.matches = label.words.includes(wanted);
      if (wanted && label.matches) matches.push({ region, label });
    }
  }
  byId("matches").textContent = wanted && `${matches.length} found`;
  draw();
  listWaits();
}

function nextMatch(step) {
  if (!matches.length) return;
  matchAt = ((matchAt < 0 && step < 0 ? 0 : matchAt) + step + matches.length) % matches.length;
  byId("matches").textContent = `${matchAt + 1} of ${matches.length}`;
  reveal(matches[matchAt].region, matches[matchAt].label);
}

function waitRow({ region, label, cost, runs, reason, detail, source }) {
  const cell = (text, note = "") => {
    const made = element("td", text);
    made.append(element("small", note));
    return made;
  };
  const row = Object.assign(element("tr", ""), { tabIndex: 0 });
  row.append(element("td", formatTime(cost), "number"), element("td", runs, "number"));
  row.append(cell(label.name, region === entry ? "" : `in ${data.regions[region].name}`));
  row.append(cell(label.kind, label.detail), cell(reason, detail));
  row.append(Object.assign(cell(source.replace(/^.*[/\\](?=[^/\\]*:\d+$)/, "")), { title: source })); // folders on hover
  row.onclick = () => {
    reveal(region, label);
    canvas.scrollIntoView({ block: "nearest" });
  };
  row.onkeydown = (event) => event.key === "Enter" && row.click();
  return row;
}

function listWaits() {
  const waits = listing.order.waits.filter((wait) => wait.label.matches);
  const total = waits.reduce((sum, wait) => sum + wait.cost, 0);
  byId("waits").tBodies[0].replaceChildren(...waits.slice(0, listing.count).map(waitRow));
  byId("wait-count").textContent = `${waits.length} ${view.isSearching ? "matching" : "in all"}, ${formatTime(total)} each step`;
  byId("more").hidden = waits.length <= listing.count;
  [...byId("orders").children].forEach((button, at) => (button.ariaPressed = data.orders[at] === listing.order));
}

let drag = null;
canvas.onpointerdown = (event) => (drag = { x: event.clientX, from: view.from, to: view.to, hasMoved: false });
canvas.onpointerleave = () => (byId("tip").hidden = true);
canvas.onpointermove = (event) => drag || hover(event);
addEventListener("pointermove", (event) => {
  if (!drag || !(drag.hasMoved ||= Math.abs(event.clientX - drag.x) > 3)) return;
  const shift = ((drag.x - event.clientX) / plotWidth) * (drag.to - drag.from);
  byId("tip").hidden = true;
  show(drag.from + shift, drag.to + shift);
});
addEventListener("pointercancel", () => (drag = null));
addEventListener("pointerup", (event) => {
  const isClick = drag && !drag.hasMoved;
  drag = null;
  if (!isClick) return;
  const span = spanUnder(event);
  view.chosen = span?.label ?? null;
  if (span?.body === undefined) draw();
  else openRegion(span.body);
});
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaMode ? 30 : 1;
  const shift = ((event.deltaX * pixels) / plotWidth) * (view.to - view.from);
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) show(view.from + shift, view.to + shift);
  else zoom(Math.exp((event.deltaY * pixels) / 400), toMoment(event.clientX - canvas.getBoundingClientRect().left));
  hover(event);
}, { passive: false });
addEventListener("resize", () => {
  layOut();
  draw();
});

byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("fit").onclick = () => show(0, Infinity);
byId("up").onclick = () => openRegion(data.regions.findIndex(({ callees }) => Object.values(callees).flat().includes(view.region)));
byId("region").onchange = () => openRegion(Number(byId("region").value));
byId("search").oninput = search;
byId("search").onkeydown = (event) => event.key === "Enter" && nextMatch(event.shiftKey ? -1 : 1);
byId("more").onclick = () => {
  listing.count *= 4;
  listWaits();
};
data.regions.forEach(({ name, runs }, region) => {
  byId("region").prepend(new Option(region === entry ? `${name} (the whole step)` : `${name} (${runs} runs a step)`, region));
});
byId("region").hidden = entry === 0;
for (const order of data.orders.length > 1 ? data.orders : []) {
  byId("orders").appendChild(element("button", order.label)).onclick = () => {
    listing.order = order;
    listWaits();
  };
}
listWaits();
openRegion(entry);
