-- A key's limits. Its minute is a sliding window: a list of what it spent in each tenth of a second. The totals
-- and the latest tenth are kept apart, so that most calls touch nothing else.
-- A tenth is packed as its last time, requests and tokens. A minute is its latest tenth, its totals, and the
-- time of its oldest tenth.
local TENTH_FORMAT, MINUTE_FORMAT = '<ddd', '<dddddd'
local minutes = {}

local function minute(key)
  if minutes[key] then return minutes[key] end
  local stored = redis.call('GET', RATE_MINUTE .. key)
  local m = {at = 0, new_requests = 0, new_tokens = 0, requests = 0, tokens = 0, oldest_at = 0}
  minutes[key] = m
  -- A minute that is dated in the future is from before the clock was stepped back.
  if not stored or struct.unpack(MINUTE_FORMAT, stored) > now + 1 then
    redis.call('DEL', RATE_TENTHS .. key)
    return m
  end
  m.at, m.new_requests, m.new_tokens, m.requests, m.tokens, m.oldest_at = struct.unpack(MINUTE_FORMAT, stored)
  if m.new_requests + m.new_tokens > 0 and math.floor(m.at * 10) ~= math.floor(now * 10) then
    redis.call('RPUSH', RATE_TENTHS .. key, struct.pack(TENTH_FORMAT, m.at, m.new_requests, m.new_tokens))
    redis.call('EXPIRE', RATE_TENTHS .. key, 120)
    m.new_requests, m.new_tokens = 0, 0
  end
  while m.oldest_at <= now - 60 do
    local oldest = redis.call('LINDEX', RATE_TENTHS .. key, 0)
    if not oldest then
      m.requests, m.tokens, m.oldest_at = m.new_requests, m.new_tokens, now - 1
      break
    end
    local at, requests, tokens = struct.unpack(TENTH_FORMAT, oldest)
    m.oldest_at = at
    if at <= now - 60 then
      redis.call('LPOP', RATE_TENTHS .. key)
      m.requests, m.tokens = m.requests - requests, m.tokens - tokens
    end
  end
  return m
end

local function spend(key, requests, tokens)
  local m = minute(key)
  m.at, m.new_requests, m.new_tokens = now, m.new_requests + requests, m.new_tokens + tokens
  m.requests, m.tokens = m.requests + requests, m.tokens + tokens
end

-- Returns the seconds until this many requests and tokens have left the window.
local function wait_for(key, requests, tokens)
  for _, tenth in ipairs(redis.call('LRANGE', RATE_TENTHS .. key, 0, -1)) do
    local at, its_requests, its_tokens = struct.unpack(TENTH_FORMAT, tenth)
    requests, tokens = requests - its_requests, tokens - its_tokens
    if requests <= 0 and tokens <= 0 then return math.ceil(at + 60 - now) end
  end
  -- The rest is either the latest tenth's, or reserved for answers that may turn out shorter.
  return tokens <= minute(key).new_tokens and 60 or 5
end

-- Returns the limit that the ticket would exceed, if any, and the seconds after which to retry.
local function exceeded_limit(ticket)
  local limits, key = ticket.limits, ticket.key
  fetch({'open ' .. key, 'set-aside ' .. key})
  if limits.concurrent and count('open ' .. key) >= limits.concurrent then return 'concurrent', 1 end
  local excess = limits.requests and minute(key).requests + 1 - limits.requests or 0
  if excess > 0 then return 'requests', wait_for(key, excess, 0) end
  excess = limits.throttle and minute(key .. ' ' .. ticket.fleet).requests + 1 - limits.throttle or 0
  if excess > 0 then return 'throttle', wait_for(key .. ' ' .. ticket.fleet, excess, 0) end
  excess = limits.tokens and minute(key).tokens + count('set-aside ' .. key) + ticket.set_aside - limits.tokens or 0
  if excess > 0 then return 'tokens', wait_for(key, 0, excess) end
end

local function save_minutes()
  for key, m in pairs(minutes) do
    local packed = struct.pack(MINUTE_FORMAT, m.at, m.new_requests, m.new_tokens, m.requests, m.tokens, m.oldest_at)
    redis.call('SET', RATE_MINUTE .. key, packed, 'EX', '61')
  end
end
