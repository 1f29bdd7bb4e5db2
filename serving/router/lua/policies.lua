-- Which replica gets a request.
local ROTATIONS, MARKS, PREFIXES = 'fleetops:rotations', 'fleetops:marks', 'fleetops:prefixes:'
-- A fleet remembers this many prompt beginnings, a new one taking an old one's place.
local PREFIX_PLACES, PREFIX_LIFETIME_S = 65536, 600
local marks, fleets = {}, {}

local function read_marks()
  local found = redis.call('ZRANGEBYSCORE', MARKS, now, '+inf', 'WITHSCORES')
  for i = 1, #found, 2 do marks[found[i]] = tonumber(found[i + 1]) end
end

local function fleet_of(id)
  if fleets[id] then return fleets[id] end
  local rotation = cjson.decode(redis.call('HGET', ROTATIONS, id) or ARGV[3])
  local fleet = {id = id, rules = rotation.rules, replicas = {}}
  for _, target in ipairs(rotation.targets) do
    local name = target.replica_id
    if not (marks['out ' .. name] or marks['evacuated ' .. name] or marks['unreachable ' .. name]) then
      local replica = {id = name, slots = target.slots, held = 'held ' .. name, load = 'load ' .. name}
      replica.open = target.slots - (marks['probed ' .. name] and 1 or 0)
      table.insert(fleet.replicas, replica)
    end
  end
  for _, replica in ipairs(fleet.replicas) do
    local returning_until = marks['returning ' .. replica.id]
    if returning_until and #fleet.replicas > 1 then
      local share = 1 - (returning_until - now) / call.slow_start_s
      replica.open = math.min(replica.open, math.max(1, math.ceil(replica.slots * share)))
    end
  end
  fleets[id] = fleet
  return fleet
end

local function has_room(replica) return count(replica.held) < replica.open end

local function busyness(replica) return count(replica.held) / replica.slots end

local POLICIES = {
  ['round-robin'] = function() return 0 end,
  ['least-connections'] = busyness,
  ['least-load'] = function(replica) return count(replica.load) / replica.slots end,
}

-- A request that has failed on every replica may go to any of them again.
local function shunned(fleet, tried)
  if tried == '' then return {} end
  local ids = {}
  for id in tried:gmatch('%S+') do ids[id] = true end
  for _, replica in ipairs(fleet.replicas) do
    if not ids[replica.id] then return ids end
  end
  return {}
end

-- Ties go round, so that an idle fleet uses all of its replicas.
local function best_replica(fleet, tried)
  local cost, avoid, replicas = POLICIES[fleet.rules.policy], shunned(fleet, tried), fleet.replicas
  local best, least, place
  for offset = 1, #replicas do
    local at = (count('turn ' .. fleet.id) + offset - 1) % #replicas + 1
    local replica = replicas[at]
    if has_room(replica) and not avoid[replica.id] and (not best or cost(replica) < least) then
      best, least, place = replica, cost(replica), at
    end
  end
  return best, place
end

-- The replica that last read this prompt's beginning, if it is no busier and the tokens saved pay for its load.
local function cached_or(best, fleet, ticket)
  local chosen, key = best, PREFIXES .. fleet.id
  for _, prefix in ipairs(ticket.prefixes) do
    local checksum, id = (redis.call('HGET', key, prefix[1] % PREFIX_PLACES) or ''):match('(%S+) (%S+)')
    if tonumber(checksum) == prefix[1] then
      for _, replica in ipairs(fleet.replicas) do
        local even = busyness(replica) <= busyness(best) and count(replica.load) - prefix[2] <= count(best.load)
        if replica.id == id and has_room(replica) and even then chosen = replica end
      end
      break
    end
  end
  for _, prefix in ipairs(ticket.prefixes) do
    redis.call('HSET', key, prefix[1] % PREFIX_PLACES, string.format('%d %s', prefix[1], chosen.id))
  end
  redis.call('EXPIRE', key, PREFIX_LIFETIME_S)
  return chosen
end

local function choose(fleet, ticket)
  local best, place = best_replica(fleet, ticket.tried)
  if not best then return end
  add(nil, 'turn ' .. fleet.id, place - count('turn ' .. fleet.id))
  local hinted = ticket.prefixes[1] and ticket.tried == '' and fleet.rules.policy == 'least-load'
  return hinted and cached_or(best, fleet, ticket) or best
end
