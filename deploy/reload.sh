#!/bin/sh
# Has each pod of server.yaml take up the ConfigMap as it is now, one pod at a time, with no restart.
# It stops at the first pod that refuses. Its arguments go to kubectl: `deploy/reload.sh --namespace search`.
set -eu

name=memfit
tries=300

fail() {
    echo "$1" >&2
    exit 1
}

wanted=$(kubectl "$@" get configmap "$name" --output 'jsonpath={.data.serve\.toml}')
pods=$(kubectl "$@" get pods --selector "app=$name" --field-selector status.phase=Running --output name)
[ -n "$pods" ] || fail "no pod with the label app=$name is running"

outcomes() {
    log=$(kubectl "$@" logs "$pod") || exit 1
    printf '%s\n' "$log" | sed -En '/^(not )?reloaded/p'
}

pause() {
    left=$((left - 1))
    [ "$left" -gt 0 ] || fail "$pod: $1"
    sleep 1
}

for pod in $pods; do
    # The kubelet updates the file a minute or so after the ConfigMap. An earlier signal would reload the old one.
    left=$tries
    while :; do
        mounted=$(kubectl "$@" exec "$pod" -- cat /etc/memfit/serve.toml)
        [ "$mounted" != "$wanted" ] || break
        pause "the new serve.toml has not arrived"
    done

    before=$(outcomes "$@")
    kubectl "$@" exec "$pod" -- sh -c 'kill -HUP 1' # the image has no kill but the shell's
    left=$tries
    while :; do
        after=$(outcomes "$@")
        [ "$after" = "$before" ] || break
        pause "its log says nothing of the reload"
    done

    outcome=$(printf '%s\n' "$after" | tail -n 1)
    case $outcome in
        reloaded*) echo "$pod: $outcome" ;;
        *) fail "$pod: $outcome" ;;
    esac
done
