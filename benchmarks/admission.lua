-- A wrk script that posts the file named by its first argument and prints the result as one line of JSON.
local threads = {}
unpatched_count = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
end

-- A denial also has status 200, so check the body for a patch.
function response(status, headers, body)
  if status ~= 200 or not body:find('"patch"', 1, true) then
    unpatched_count = unpatched_count + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local error_count = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    error_count = error_count + thread:get("unpatched_count")
  end
  print(string.format('{"rate": %f, "p99_ms": %f, "errors": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000, error_count))
end
