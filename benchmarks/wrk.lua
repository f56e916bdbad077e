-- Counts the answers that are not the body given as the argument, and prints one line of figures.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  expected, wrong = args[1], 0
end

function response(status, headers, body)
  if status ~= 200 or body ~= expected then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local bad = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    bad = bad + thread:get("wrong")
  end
  print(summary.requests, bad, summary.duration, latency:percentile(50), latency:percentile(99))
end
