# Forms a Cluster with no volume, job or leader. A node's id and slots follow from its pod's name,
# so a replacement is the same node at a new address, and only has to introduce itself.

group=${POD_NAME%-*}
number=${POD_NAME##*-}

# The size is part of the id, so that nodes of two layouts never meet during a resize.
node_id() {
    printf %s "$group-$1.$CLUSTER_DOMAIN/$CLUSTER_SIZE" | sha1sum | cut -c1-40
}

describe_self() {
    slots="$((16384 * number / CLUSTER_SIZE))-$((16384 * (number + 1) / CLUSTER_SIZE - 1))"
    echo "$(node_id "$number") $POD_IP:6379@16379 myself,master - 0 0 $((number + 1)) connected $slots"
    echo "vars currentEpoch $CLUSTER_SIZE lastVoteEpoch 0"
}

meet() {
    # CLUSTER MEET takes no names. The peer's own line also shows that DNS is not out of date.
    address=$(valkey-cli -t 2 -h "$group-$1.$CLUSTER_DOMAIN" cluster nodes 2> /dev/null |
        sed -n "s/^$2 \(.*\):6379@.* myself,.*/\1/p")
    if [ -n "$address" ]; then
        echo "meeting $group-$1 at $address: $(valkey-cli cluster meet "$address" 6379 2>&1)"
    fi
}

meet_peers() {
    set +e
    pause=1
    while sleep "$pause"; do
        pause=10
        known=$(valkey-cli cluster nodes 2> /dev/null | grep -v -e fail -e noaddr -e disconnected)
        for peer in $(seq 0 $((CLUSTER_SIZE - 1))); do
            id=$(node_id "$peer")
            case $known in
                *"$id"*) ;;
                *) pause=1; [ "$peer" = "$number" ] || meet "$peer" "$id" ;;
            esac
        done
    done
}
