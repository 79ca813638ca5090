// The data of explorer.py, unpacked. Times are nanoseconds.
// A sequence is stored once, however often it runs. A place says where one of its runs lies in the step.
const data = JSON.parse(byId("data").textContent);
const texts = (numbers) => numbers.map((number) => data.strings[number]);
const [COMPUTE, WAITING, RECOMPUTED] = ["compute", "waiting", "recomputed"];
const FIRST_LANES = [RECOMPUTED, WAITING, "network", "to host", "from host"];
const STEP = { origin: 0, scale: 1, held: 0, trips: [] };

const COLOURS = {
  "library call": "#3d5a8a", "other kernel": "#93a9cc", "repeated by jax.checkpoint": "#b3a6d1",
  "all-gather": "#12936a", "reduce-scatter": "#e0a100", "all-reduce": "#8259d9", "all-to-all": "#c95fb0",
  "other transfer": "#2aa7c9", "offloaded by a rewrite": "#a8642a", "recomputed by a rewrite": "#f2760c",
  "exposed wait": "#e5383b",
};

const labels = data.labels.map((numbers) => {
  const [name, kind, detail, source, opName, axis, pass, layer, done] = texts(numbers);
  return { name, kind, detail, source, opName, axis, pass, layer, done, words: texts(numbers).join("\n") };
});

// All that can be chosen: bars, loops, waits, buffers and rewrites. The browser's history refers to them by number.
const items = [];

function addItem(type, fields) {
  items.push({ type, id: items.length, isLit: true, ...fields });
  return items.at(-1);
}

function category(label, lane, rewrite) {
  if (rewrite?.kind === "recompute") return "recomputed by a rewrite";
  if (rewrite?.kind === "offload") return "offloaded by a rewrite";
  if (lane !== COMPUTE) return Object.hasOwn(COLOURS, label.kind) ? label.kind : "other transfer";
  if (label.opName.includes("rematted_computation")) return "repeated by jax.checkpoint";
  return label.kind === "custom-call" ? "library call" : "other kernel";
}

// With `reach`, the latest end so far, spans can be searched even where they overlap.
function indexed(spans) {
  let reach = 0;
  for (const span of spans.sort((a, b) => a.begin - b.begin)) span.reach = reach = Math.max(reach, span.end);
  return spans;
}

// The spans of one run that lie between two moments of the step.
function* between(spans = [], { origin, scale }, from, to) {
  const [first, last] = [(from - origin) / scale, (to - origin) / scale];
  let [low, high] = [0, spans.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (spans[middle].reach < first) low = middle + 1;
    else high = middle;
  }
  for (let at = low; at < spans.length && spans[at].begin <= last; at++) if (spans[at].end >= first) yield spans[at];
}

const momentOf = ({ origin, scale }, time) => origin + time * scale;
const tripTime = (loop) => (loop.end - loop.begin) / loop.trips;

// A measured loop has the `beginnings` of its trips. Simulated trips are all alike.
const tripBegin = (loop, place, trip) => momentOf(place, loop.beginnings ? (loop.beginnings[trip] ?? loop.end) : loop.begin + trip * (tripTime(loop) || 0));

function tripAt(loop, place, moment) {
  const time = (moment - place.origin) / place.scale;
  return clamp(loop.beginnings?.findLastIndex((each) => each <= time) ?? Math.floor((time - loop.begin) / tripTime(loop)), 0, loop.trips - 1);
}

// The place of each of a loop's callees in one trip, stretched over `count` trips.
// Trips may differ, and the busiest is what is stored, so it may have to shrink to the mean.
function enter(loop, place, trip, count = 1) {
  const needed = loop.callees.reduce((sum, callee) => sum + callee.time, 0);
  const scale = place.scale * count * Math.min(tripTime(loop) / needed || 1, 1);
  const [held, trips] = [place.held + loop.held, [...place.trips, trip]];
  let origin = momentOf(place, loop.begin + trip * tripTime(loop));
  return loop.callees.map((callee) => {
    origin += callee.time * scale;
    return [callee, { origin: origin - callee.time * scale, scale, held, trips }];
  });
}

// Every run of every sequence between two moments. Trips shorter than `grain` are taken several at a time.
function* runsBetween(sequence, place, from, to, grain) {
  yield [sequence, place];
  for (const loop of between(sequence.loops, place, from, to)) {
    const [begin, length] = [momentOf(place, loop.begin), tripTime(loop) * place.scale];
    if (!length) continue;
    const count = Math.ceil(grain / length);
    let trip = Math.max(Math.floor((from - begin) / length), 0);
    for (; trip < loop.trips && begin + trip * length <= to; trip += count) {
      for (const run of enter(loop, place, trip, Math.min(count, loop.trips - trip))) yield* runsBetween(...run, from, to, grain);
    }
  }
}

// Where a sequence runs in these trips of the loops around it, the outermost first. Infinity is the last trip.
function placeOf(sequence, trips = []) {
  const loop = sequence.caller;
  if (!loop) return STEP;
  const outer = placeOf(loop.sequence, trips);
  const trip = Math.min(trips[outer.trips.length] ?? 0, loop.trips - 1);
  return enter(loop, outer, trip).find(([callee]) => callee === sequence)[1];
}

function unpackSequence(track, sequence, rewriteOf) {
  const spans = sequence.bars.map(([number, laneNumber, begin, length]) => {
    const [label, lane] = [labels[number], data.strings[laneNumber]];
    const rewrite = rewriteOf.get(label.name);
    const bar = addItem("bar", { track, sequence, label, name: label.name, lane, begin, end: begin + length, rewrite });
    rewrite?.bars.push(bar);
    return Object.assign(bar, { category: category(label, lane, rewrite) });
  });
  const loops = sequence.loops.map(([at, trips, callees, held]) => {
    const called = callees.map((index) => track.sequences[index]);
    return Object.assign(spans[at], { type: "loop", trips, held, callees: called, title: called.at(-1)?.title ?? "loop, 0 trips" });
  });
  const pauses = sequence.pauses.map(([at, begin, length]) => {
    const [transfer, { label, name }] = [spans[at], spans[at]];
    const fields = { track, sequence, label, name, transfer, lane: WAITING, category: "exposed wait", begin, end: begin + length };
    return (transfer.pause = addItem("pause", fields));
  });
  const clones = spans.filter((bar) => bar.rewrite?.kind === "recompute");
  const bars = [...spans.filter((bar) => bar.type === "bar"), ...pauses, ...clones.map((bar) => addItem("bar", { ...bar, id: items.length, lane: RECOMPUTED }))];
  sequence.lanes = new Map([...Map.groupBy(bars, (bar) => bar.lane)].map(([lane, own]) => [lane, indexed(own)]));
  sequence.memory = indexed(sequence.memory.map(([begin, bytes], at, all) => ({ begin, end: all[at + 1]?.[0] ?? sequence.time, bytes })));
  Object.assign(sequence, { bars: spans, loops: indexed(loops), inTurn: [...spans, ...pauses].sort((a, b) => a.begin - b.begin) });
}

function unpackLists(track) {
  const named = (layers) => layers.map(([number, share]) => [data.strings[number], share]);
  track.waits = track.waits.map(([index, node, cost, runs, shares, layers, ...numbers]) => {
    const [reason, detail, source, inFunction, sourceNote] = texts(numbers);
    const transfer = track.sequences[index].bars[track.sequences[index].waited[node]];
    return (transfer.wait = { transfer, cost, runs, shares, layers: named(layers), reason, detail, source, inFunction, sourceNote });
  });
  track.buffers = track.buffers.map(([index, begin, end, bytes, layers, ...numbers]) => {
    const [name, shape, lastUser, source, axis, pass, layer] = texts(numbers);
    const fields = { name, shape, lastUser, source, axis, pass, layer, words: [name, shape, source, axis, pass, layer].join("\n") };
    return addItem("buffer", { track, sequence: track.sequences[index], begin, end, bytes, layers: named(layers), ...fields });
  });
}

function unpackTrack(track) {
  const rewriteOf = new Map();
  track.rewrites = track.rewrites.map(([bytes, cost, added, ...numbers]) => {
    const [kind, name, detail, source] = texts(numbers);
    const rewrite = addItem("rewrite", { track, kind, name, detail, source, bytes, cost, bars: [], words: [...texts(numbers), ...added].join("\n") });
    for (const each of added) rewriteOf.set(each, rewrite);
    return rewrite;
  });
  for (const sequence of track.sequences) unpackSequence(track, sequence, rewriteOf);
  unpackLists(track);
  track.entry = Object.assign(track.sequences.at(-1), { depth: 0 });
  // A branch that is not taken, or a call on a side stream, is not drawn from the inside.
  const drawn = [track.entry];
  for (const sequence of drawn) {
    for (const loop of sequence.loops) {
      loop.depth = sequence.depth;
      const unseen = loop.callees.filter((callee) => !callee.caller);
      drawn.push(...unseen.map((callee) => Object.assign(callee, { caller: loop, depth: sequence.depth + 1 })));
    }
  }
  const used = drawn.flatMap((each) => [...each.lanes.keys()]).sort();
  const lanes = new Set([COMPUTE, ...FIRST_LANES.filter((lane) => used.includes(lane) || (lane === WAITING && track.memory)), ...used]);
  const loops = drawn.flatMap((each) => each.loops);
  const depth = loops.reduce((most, loop) => Math.max(most, loop.depth + 1), 0);
  const byName = new Map(drawn.flatMap((each) => each.bars).reverse().map((bar) => [bar.name, bar]));
  return Object.assign(track, { drawn, lanes: [...lanes], loops, depth, byName });
}

const loopsAround = (sequence) => (sequence.caller ? [...loopsAround(sequence.caller.sequence), sequence.caller] : []);
const runName = (name, trips) => `${name} ${trips}`;

// A trace is flat. The nth run of an instruction belongs to the nth trip of the loops that it has in `simulated`.
function findLoops(track, simulated) {
  const [sequence, loops] = [track.entry, new Map()];
  for (const [name, bars] of Map.groupBy(sequence.bars, (bar) => bar.name)) {
    const around = loopsAround(simulated.byName.get(name)?.sequence ?? {});
    const runs = around.reduce((product, loop) => product * loop.trips, 1);
    bars.forEach((bar, at) => {
      let [run, each] = [Math.floor((at * runs) / bars.length), runs];
      bar.within = around.map((loop) => Math.floor(run / (each /= loop.trips)) % loop.trips);
      around.forEach(({ name, label, title, trips }, depth) => {
        const within = bar.within.slice(0, depth);
        const fields = { track, sequence, name, label, title, trips, depth, within, lane: COMPUTE, callees: [], beginnings: [], begin: Infinity, end: 0 };
        bar.loop = loops.get(runName(name, within)) ?? addItem("loop", fields);
        loops.set(runName(name, within), Object.assign(bar.loop, { begin: Math.min(bar.loop.begin, bar.begin), end: Math.max(bar.loop.end, bar.end) }));
        bar.loop.beginnings[bar.within[depth]] = Math.min(bar.loop.beginnings[bar.within[depth]] ?? Infinity, bar.begin);
      });
    });
  }
  track.loops = sequence.loops = indexed([...loops.values()]);
  track.depth = track.loops.reduce((most, loop) => Math.max(most, loop.depth + 1), 0);
  track.byRun = new Map([...loops, ...sequence.bars.map((bar) => [runName(bar.name, bar.within), bar]).reverse()]);
}

const tracks = data.tracks.map(unpackTrack);
tracks.forEach((track, at) => track.isMeasured && findLoops(track, tracks[at + 1]));
const SHORTEST_SPAN = 200;
const stepTime = Math.max(...tracks.map((track) => track.entry.time), SHORTEST_SPAN);

// From when to when something lasts. A rewrite lasts from its first instruction to its last, over all trips of a stack.
function extentOf(item, place) {
  if (item.type !== "rewrite") return [momentOf(place, item.begin), momentOf(place, item.end)];
  const bars = item.bars.length ? item.bars : [item.track.byName.get(item.name) ?? { sequence: item.track.entry, begin: 0, end: stepTime }];
  const last = bars.some((bar) => bar.sequence !== bars[0].sequence) ? Array(item.track.depth).fill(Infinity) : [];
  const begin = Math.min(...bars.map((bar) => momentOf(placeOf(bar.sequence), bar.begin)));
  return [begin, Math.max(...bars.map((bar) => momentOf(placeOf(bar.sequence, last), bar.end)))];
}
