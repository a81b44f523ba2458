# `systemctl reload warmroute` applies changes to workers, api_keys and tenants.
workers:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
redis: unix:///run/warmroute-index/valkey.sock
shutdown_timeout: 120

# To serve other machines, set both. `openssl rand -hex 24` makes a key.
#host: 0.0.0.0
#api_keys: []
