#!/usr/bin/env bash
# Checks a fleetops record with ssh-keygen, jq, and sha256sum or shasum. Names the first bad entry.
# usage: bash verify.sh [FOLDER] [--since HASH]     (FOLDER holds log/; by default, the one with this script)
set -u
die() { echo "$*" >&2; exit 1; }
folder=.; [[ $0 != */* ]] || folder=${0%/*}
since=
while (($#)); do
  [[ $1 != --since ]] || set -- "--since=${2-}" "${@:3}"
  if [[ $1 =~ ^--since=(.*[^0-9a-f])?([0-9a-f]{64}) ]]; then since=${BASH_REMATCH[2]}
  elif [[ $1 == -* ]]; then die "usage: bash verify.sh [FOLDER] [--since HASH], with the hash as an earlier HEAD has it"
  else folder=$1; fi
  shift
done
sum=(sha256sum); command -v sha256sum >/dev/null || sum=(shasum -a 256)
for tool in ssh-keygen jq "${sum[0]}"; do command -v "$tool" >/dev/null || die "$tool is needed, and not installed."; done
cd "$folder/log" 2>/dev/null || cd "$folder" || exit 1

hash() { local line; line=$("${sum[@]}" <"$1") && echo "${line%% *}"; }
signed() { # FILE PRINCIPAL NAMESPACE. ssh-keygen ignores what follows a signature's last line.
  local armor; IFS= read -r -d '' armor <"$1.sig"
  [[ ${armor#*-----END SSH SIGNATURE-----} == $'\n' ]] &&
    ssh-keygen -Y verify -f <(echo "$good") -I "$2" -n "$3" -s "$1.sig" <"$1" >/dev/null 2>&1
}
signer() { # FILE FIELD: the line for allowed_signers of the key that a key entry adds or retires
  jq -r --arg field "$2" '.[$field] // empty | select(.principal | test("^[a-z0-9][a-z0-9._-]*$"))
    | "\(.principal) namespaces=\"fleetops-\(if .principal == "site" then "entry" else "decision" end)\" \(.public_key)"' "$1"
}
unexcused() { # Only a later entry can excuse a missing body, so these are judged last.
  first=''
  for each in $bodiless; do [[ $redacted == *" $each "* || ${first:-$each} -lt $each ]] || first=$each; done
  [[ -n $first ]]
}
check_bodiless() { ! unexcused || die "Entry $first is bad: its body is missing, and is neither withheld nor redacted."; }
bad() { # If the other envelopes still lead to the head, an earlier missing body may be the first fault.
  for ((i = seq; i <= last && ${#bodiless}; i++)); do
    printf -v n %06d.json $i
    if ! read -r prev redacts < <(jq -r '"\(.prev) \(.redacts)"' "$n" 2>/dev/null) || [[ $prev != "$previous" ]]; then break; fi
    previous=$(hash "$n") redacted+="$redacts "
  done
  [[ $previous != "$head" ]] || check_bodiless
  unexcused && die "Entry $seq is bad: $1; entry $first lacks its body too."
  die "Entry $seq is bad: $1."
}

[[ -f HEAD && $(<HEAD) =~ ^([1-9][0-9]{0,14})\ ([0-9a-f]{64})$ ]] || die "HEAD is missing or malformed."
last=${BASH_REMATCH[1]} head=${BASH_REMATCH[2]}
# Trust starts at entry 1, which adds the site's key and is signed by it.
good=$(signer 000001.body.json adds 2>/dev/null) added='' previous=null key_entries=' ' redacted=' ' bodiless='' found=''
read -r _ record _ < <(ssh-keygen -l -f - <<<"${good#*\" }" 2>/dev/null)

for ((seq = 1; seq <= last; seq++)); do
  printf -v n %06d $seq
  ((seq % 500)) || echo "$seq of $last" >&2
  [[ -f $n.json && -f $n.json.sig ]] || bad "its envelope or the site's signature is missing"
  signed "$n.json" site fleetops-entry || bad "no key that is good for the site at this entry signed these bytes"
  read -r format log number prev body author_sig withheld redacts kind < <(
    jq -r '[.format, .log, .seq, .prev, .body, .author_sig, .withheld, .redacts, .kind] | map(tostring) | join(" ")' "$n.json")
  [[ $format == 1 && $log == "$record" ]] || bad "it is in another format, or of another record"
  [[ $number == "$seq" && $prev == "$previous" ]] || bad "it does not follow the entry before it"
  [[ $redacts == null ]] || [[ $redacts =~ ^[1-9][0-9]*$ && $redacts -lt $seq && $key_entries != *" $redacts "* ]] ||
    bad "it redacts an entry that cannot be redacted"
  [[ $kind != key ]] || [[ $withheld == false && -f $n.body.json ]] || bad "a key entry's body is withheld or missing"
  [[ $author_sig != null || ! -e $n.body.json.sig ]] || bad "an author's signature lies beside it, and its envelope names none"
  if [[ -f $n.body.json ]]; then
    [[ $(hash "$n.body.json") == "$body" ]] || bad "its body does not match the hash in its envelope"
    if [[ $author_sig != null ]]; then
      [[ -f $n.body.json.sig && $(hash "$n.body.json.sig") == "$author_sig" ]] || bad "its author's signature is missing or changed"
      author=$(jq -r --arg log "$record" --arg kind "$kind" 'select(.log == $log and .kind == $kind).author.name' "$n.body.json")
      signed "$n.body.json" "$author" fleetops-decision || bad "no key that is good for its author at this entry signed it"
    fi
    if [[ $kind == key ]]; then
      key_entries+="$seq " adds=$(signer "$n.body.json" adds) retires=$(signer "$n.body.json" retires)
      [[ -z $adds || $added != *"${adds##* }"* ]] || bad "it adds a key a second time"
      [[ -z $retires ]] || good=${good//"$retires"/}
      [[ -z $adds ]] || good+=$'\n'$adds added+=$adds$'\n'
    elif [[ $kind == release || $kind == redaction ]]; then
      for released in $(jq '.releases[]? | numbers' "$n.body.json"); do
        printf -v r %06d "$released"
        [[ -f $r.body.json ]] || bodiless+=" $released"
      done
    fi
  elif [[ $withheld != true ]]; then
    bodiless+=" $seq"
  fi
  [[ $redacts == null ]] || redacted+="$redacts "
  previous=$(hash "$n.json")
  [[ $previous != "$since" ]] || found=$seq
done

[[ $previous == "$head" ]] || die "Entry $last is bad: it is not the entry that HEAD names."
check_bodiless
[[ -f allowed_signers && $(jq -Rr 'select(test("^(#|$)") | not)' allowed_signers)$'\n' == "$added" ]] ||
  die "allowed_signers is missing, or does not list the keys that the record added."
[[ -z $since || -n $found ]] || die "No entry has the hash $since: the record was cut short or rewritten since."
[[ $last == 1 ]] && verdict='The only entry verifies' || verdict="All $last entries verify"
echo "$verdict. Keep this head: $last $head"
[[ ! -e $(printf %06d.json $seq) ]] || echo "There are entries beyond HEAD, which were not checked."
