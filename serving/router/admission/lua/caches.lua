-- Remembers which replicas were sent each prompt prefix, and so may have it in their caches.
--
-- A fleet has a hash table of fixed size, where a collision replaces the old prefix. An entry is the prefix's
-- checksum, and then "REPLICA TIME" for each replica that has had it, the latest first. Caches evict as they fill,
-- so time is counted in the prompt tokens that the average replica has read.
local PREFIX_BUCKETS, PREFIX_LIFETIME_S = 131072, 600
-- A replica that had a prefix this long before the latest one did is taken to have half of it.
local HALF_EVICTED_TOKENS = 250000

-- Returns the table's entries for a ticket. In `tokens` is how much of its prompt each replica may have.
local function look_up(fleet, ticket)
  local buckets = {}
  for i, prefix in ipairs(ticket.prefixes) do buckets[i] = string.format('%d', prefix[1] % PREFIX_BUCKETS) end
  local stored = redis.call('HMGET', PROMPT_PREFIXES .. fleet.id, 'time', unpack(buckets))
  local holders, tokens = {}, {}
  for i, prefix in ipairs(ticket.prefixes) do
    local checksum, listed = (stored[i + 1] or ''):match('(%d+)(.*)')
    holders[i] = tonumber(checksum) == prefix[1] and listed or ''
    -- The same replicas gain nothing from a shorter prefix.
    if holders[i] ~= holders[i - 1] then
      local latest
      for id, time in holders[i]:gmatch('(%S+) (%d+)') do
        latest = latest or time
        tokens[id] = math.max(tokens[id] or 0, math.floor(prefix[2] / (1 + (latest - time) / HALF_EVICTED_TOKENS)))
      end
    end
  end
  return {time = tonumber(stored[1]) or 0, buckets = buckets, holders = holders, tokens = tokens}
end

local function remember(fleet, ticket, cached, chosen)
  local time = cached.time + math.ceil((ticket.prefixes[1][2] - (cached.tokens[chosen.id] or 0)) / #fleet.replicas)
  -- Replicas that have left the rotation are dropped, so that no entry outgrows the fleet.
  local others = {}
  for _, replica in ipairs(fleet.replicas) do others[replica.id] = replica ~= chosen end
  local function if_other(id) return not others[id] and '' end

  local fields, first, listed = {'time', string.format('%d', time)}, string.format(' %s %d', chosen.id, time), nil
  for i, prefix in ipairs(ticket.prefixes) do
    if cached.holders[i] ~= cached.holders[i - 1] then listed = first .. cached.holders[i]:gsub(' (%S+) ?%d*', if_other) end
    fields[2 * i + 1], fields[2 * i + 2] = cached.buckets[i], string.format('%d%s', prefix[1], listed)
  end
  redis.call('HSET', PROMPT_PREFIXES .. fleet.id, unpack(fields))
  redis.call('EXPIRE', PROMPT_PREFIXES .. fleet.id, PREFIX_LIFETIME_S)
end
