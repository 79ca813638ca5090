// The data of page_data.py, unpacked. Times are nanoseconds.
const data = JSON.parse(document.getElementById("data").textContent);
const entry = data.regions.length - 1;

const COLOURS = {
  "library call": "#3d5a8a", "other kernel": "#8fa6c9", "loop or call": "#5f6b7d", "all-gather": "#12936a",
  "reduce-scatter": "#e0a100", "all-reduce": "#8259d9", "all-to-all": "#c95fb0", "other transfer": "#2aa7c9",
  "exposed wait": "#e5383b",
};

function category(label, lane) {
  if (label.callees) return "loop or call";
  if (lane === 0) return label.kind === "custom-call" ? "library call" : "other kernel";
  return Object.hasOwn(COLOURS, label.kind) ? label.kind : "other transfer";
}

for (const region of data.regions) {
  for (const [node, numbers] of Object.entries(region.labels)) {
    const [name, kind, detail, source, opName] = numbers.map((number) => data.strings[number]);
    const words = [name, kind, detail, source, opName].join("\n").toLowerCase();
    const [callees, trips] = [region.callees[node], region.trips[node]];
    region.labels[node] = { name, kind, detail, source, opName, words, callees, trips, matches: true };
  }
}

for (const order of data.orders) {
  order.waits = order.waits.map(([region, node, cost, runs, ...numbers]) => {
    const [reason, detail, source] = numbers.map((number) => data.strings[number]);
    return { region, label: data.regions[region].labels[node], cost, runs, reason, detail, source };
  });
  const waitOf = new Map(order.waits.map((wait) => [wait.label, wait]));
  order.regions.forEach((run, index) => {
    const { labels, lanes } = data.regions[index];
    run.lanes = lanes.map(() => []);
    for (const [node, lane, begin, length] of run.bars) {
      const label = labels[node];
      run.lanes[lane].push({ label, begin, end: begin + length, category: category(label, lane), body: run.bodies[node] });
    }
    run.pauses = run.pauses.map(([node, begin, length]) => {
      const label = labels[node];
      return { label, begin, end: begin + length, category: "exposed wait", wait: waitOf.get(label) };
    });
    run.memory = run.memory.map(([begin, bytes], at, all) => ({ begin, end: all[at + 1]?.[0] ?? run.time, bytes }));
    run.peak = run.memory.reduce((most, step) => Math.max(most, step.bytes), 0);
  });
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

// The first of these sorted spans that ends at or after the moment.
function firstReaching(spans, moment) {
  let [low, high] = [0, spans.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].end < moment) low = middle + 1;
    else high = middle;
  }
  return low;
}
