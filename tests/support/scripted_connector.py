"""A KV connector that moves no data: each request's `kv_transfer_params` say what happens to it.

`load` is a number of tokens, with `later` for an async load and `fail` for a failed one; `save`
exports after the finish; `raise` fails the lookup. `ScriptedWorker` reports the results, unless
its folder has `hold_transfers`.
The file `released` lists those that were refused before the engine.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


@dataclass
class Results(KVConnectorMetadata):
    finished_recving: set = field(default_factory=set)
    finished_sending: set = field(default_factory=set)
    failed_recving: set = field(default_factory=set)
    invalid_block_ids: set = field(default_factory=set)


class ScriptedConnector(KVConnectorBase_V1):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.results = Results()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        wishes = request.kv_transfer_params or {}
        if wishes.get("raise"):
            raise ConnectionError("the cache server is gone")
        tokens = wishes.get("load", 0)
        return tokens, bool(tokens and wishes.get("later"))

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        wishes = request.kv_transfer_params or {}
        if not num_external_tokens:
            return
        wishes["load"] = 0
        if wishes.get("later"):
            self.results.finished_recving.add(request.request_id)
        if wishes.get("fail") and wishes.get("later"):
            self.results.failed_recving.add(request.request_id)
        elif wishes.get("fail"):
            self.results.invalid_block_ids.add(blocks.get_block_ids()[0][0])

    def request_finished(self, request, block_ids):
        if getattr(request, "abort_immediately", False):
            with Path(os.environ["SCRIPTED_WORKER_DIR"], "released").open("a") as file:
                print(json.dumps(request.kv_transfer_params), file=file)
        if saving := bool((request.kv_transfer_params or {}).get("save")):
            self.results.finished_sending.add(request.request_id)
        return saving, None

    def build_connector_meta(self, scheduler_output):
        if Path(os.environ["SCRIPTED_WORKER_DIR"], "hold_transfers").exists():
            return Results()
        results, self.results = self.results, Results()
        return results

    def _in_the_worker(self, *args, **kwargs):
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _in_the_worker
