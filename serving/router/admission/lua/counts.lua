-- The admission script is these files, joined by redis_client.py. ARGV[1] is a redis_client.Call.
--
-- Every count is kept twice: as the site's total, and as each router's share of it. So when a router
-- dies, subtracting its share frees all of its slots.
local call = cmsgpack.unpack(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local NONE = {}
-- The totals as this call found them, what it has added, and each router's part of that.
local found, added, shares = {}, {}, {}

local function fetch(names)
  local stored = redis.call('HMGET', COUNTS, unpack(names))
  for i = 1, #names do found[names[i]] = tonumber(stored[i]) or 0 end
end

local function count(name)
  if not found[name] then fetch({name}) end
  return found[name] + (added[name] or 0)
end

local function add(router, name, amount)
  added[name] = (added[name] or 0) + amount
  if router then
    local share = shares[router] or {}
    shares[router], share[name] = share, (share[name] or 0) + amount
  end
end

local function drop_share(router)
  local stored = redis.call('HGETALL', ROUTER_COUNTS .. router)
  for i = 1, #stored, 2 do add(nil, stored[i], -stored[i + 1]) end
  for name, amount in pairs(shares[router] or {}) do add(nil, name, -amount) end
  shares[router] = nil
  redis.call('DEL', ROUTER_COUNTS .. router)
end

-- Called once, at the end, so a slot that is freed and taken again in one call costs no write.
local function save_counts(hash, amounts)
  for name, amount in pairs(amounts) do
    if amount ~= 0 and redis.call('HINCRBY', hash, name, amount) == 0 then redis.call('HDEL', hash, name) end
  end
end
