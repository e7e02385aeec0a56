-- Sends a file's requests in turn, and counts the replies that are not as expected.
-- Arguments: the file, in which a zero byte ends each request; the status; text that every reply must hold.

local threads, requests, turn, status, text = {}, {}, 0, nil, nil
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  for request in io.open(args[1], "rb"):read("*a"):gmatch("%Z+") do
    table.insert(requests, request)
  end
  status, text = tonumber(args[2]), args[3]
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(got, _, body)
  if got ~= status or not body:find(text, 1, true) then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout + threads[1]:get("wrong")
  print(string.format('{"requests": %d, "seconds": %f, "p99_ms": %f, "failed": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e3, failed))
end
