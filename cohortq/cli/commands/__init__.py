"""The commands. `dispatch.COMMANDS` names the module of each."""
