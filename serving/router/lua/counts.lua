-- The ledger's script is these files, joined in the order that link.py gives. ARGV[1] is a link.Call.
--
-- Every count is kept twice: as the site's total, and as each router's share of it. So when a router
-- dies, taking its share away frees all that it held.
local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local COUNTS, SHARE = 'fleetops:counts', 'fleetops:share:'
local totals, changes = {}, {}

local function count(name)
  if not totals[name] then totals[name] = tonumber(redis.call('HGET', COUNTS, name)) or 0 end
  return totals[name]
end

local function change(hash, name, amount)
  changes[hash] = changes[hash] or {}
  changes[hash][name] = (changes[hash][name] or 0) + amount
end

local function add(router, name, amount)
  totals[name] = count(name) + amount
  change(COUNTS, name, amount)
  if router then change(SHARE .. router, name, amount) end
end

local function drop_share(router)
  local stored = redis.call('HGETALL', SHARE .. router)
  for i = 1, #stored, 2 do add(nil, stored[i], -stored[i + 1]) end
  for name, amount in pairs(changes[SHARE .. router] or {}) do add(nil, name, -amount) end
  changes[SHARE .. router] = nil
  redis.call('DEL', SHARE .. router)
end

-- Once, at the end: a slot that is freed and taken again in one call costs no write.
local function save_counts()
  for hash, amounts in pairs(changes) do
    for name, amount in pairs(amounts) do
      if amount ~= 0 and redis.call('HINCRBY', hash, name, amount) == 0 then redis.call('HDEL', hash, name) end
    end
  end
end
