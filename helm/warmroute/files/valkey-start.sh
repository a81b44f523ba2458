# Starts Valkey in the working folder. VALKEYCLI_AUTH is the password, which valkey-cli reads too.
# A Cluster's node also gets CLUSTER_SIZE, CLUSTER_DOMAIN, POD_NAME and POD_IP.
set -eu
here=$(dirname "$0")

# Every byte is escaped, so that no password can be read as configuration.
escaped=$(printf %s "${VALKEYCLI_AUTH:?the password is empty}" | od -An -v -tx1 | tr -d '\n' | sed 's/ /\\x/g')
umask 077
printf 'include %s/valkey.conf\nrequirepass "%s"\n' "$here" "$escaped" > valkey.conf

if [ -n "${CLUSTER_SIZE:-}" ]; then
    . "$here/valkey-cluster.sh"
    echo "cluster-announce-ip $POD_IP" >> valkey.conf
    describe_self > nodes.conf
    meet_peers &
fi
exec valkey-server ./valkey.conf
