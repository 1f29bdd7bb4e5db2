-- A key's limits. A minute is a sliding window: a list of 'time amount', one for each tenth of a second.
local MINUTE, MINUTE_TOTAL = 'fleetops:minute:', 'fleetops:minute-total:'
local minutes = {}

local function parse(spending)
  local at, amount = spending:match('(%S+) (%S+)')
  return tonumber(at), tonumber(amount)
end

local function minute(name)
  if minutes[name] then return minutes[name] end
  local window = {total = tonumber(redis.call('GET', MINUTE_TOTAL .. name)) or 0, added = 0}
  while true do
    local oldest = redis.call('LINDEX', MINUTE .. name, 0)
    if not oldest then
      window.total = 0
      break
    end
    local at, amount = parse(oldest)
    if at > now - 60 then break end
    redis.call('LPOP', MINUTE .. name)
    window.total, window.changed = window.total - amount, true
  end
  minutes[name] = window
  return window
end

local function spend(name, amount)
  local window = minute(name)
  window.total, window.added, window.changed = window.total + amount, window.added + amount, true
end

-- Seconds until this much has left the window.
local function wait_for(name, excess)
  for _, spending in ipairs(redis.call('LRANGE', MINUTE .. name, 0, -1)) do
    local at, amount = parse(spending)
    excess = excess - amount
    if excess <= 0 then return math.ceil(at + 60 - now) end
  end
  -- The rest is either this call's, or set aside for answers that may turn out shorter.
  return excess <= minute(name).added and 60 or 5
end

-- The limit that the ticket would break, and when to try again.
local function broken_limit(ticket)
  local limits, key = ticket.limits, ticket.key
  if limits.concurrent and count('open ' .. key) >= limits.concurrent then return 'concurrent', 1 end
  if limits.requests then
    local excess = minute('requests ' .. key).total + 1 - limits.requests
    if excess > 0 then return 'requests', wait_for('requests ' .. key, excess) end
  end
  if limits.tokens then
    local excess = minute('tokens ' .. key).total + count('set-aside ' .. key) + ticket.set_aside - limits.tokens
    if excess > 0 then return 'tokens', wait_for('tokens ' .. key, excess) end
  end
end

local function charge(ticket)
  add(ticket.router, 'open ' .. ticket.key, 1)
  add(ticket.router, 'set-aside ' .. ticket.key, ticket.set_aside)
  if ticket.limits.requests then spend('requests ' .. ticket.key, 1) end
end

local function save_minutes()
  for name, window in pairs(minutes) do
    if window.added > 0 then
      local at, amount = parse(redis.call('LINDEX', MINUTE .. name, -1) or '0 0')
      if math.floor(at * 10) == math.floor(now * 10) then
        redis.call('LSET', MINUTE .. name, -1, string.format('%.6f %d', now, amount + window.added))
      else
        redis.call('RPUSH', MINUTE .. name, string.format('%.6f %d', now, window.added))
        redis.call('EXPIRE', MINUTE .. name, 61)
      end
    end
    if window.changed then redis.call('SET', MINUTE_TOTAL .. name, window.total, 'EX', 62) end
  end
end
