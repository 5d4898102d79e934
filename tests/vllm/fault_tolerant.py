"""`inferpulse`, with `--enable-fault-tolerance` allowed for one engine.

vLLM's recovery handles a single rank, but its flags ask for several, of a model with experts.
"""

from importlib.metadata import entry_points

from inferpulse_app import cpu_worker


def main():
    cpu_worker.enable()
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    def create_fault_tolerant(arguments, *args, **kwargs):
        arguments.enable_fault_tolerance = False
        config = create(arguments, *args, **kwargs)
        config.parallel_config.enable_fault_tolerance = True
        return config

    EngineArgs.create_engine_config = create_fault_tolerant
    entry_points(group="console_scripts")["inferpulse"].load()()


if __name__ == "__main__":
    main()
