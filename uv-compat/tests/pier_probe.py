"""An agent for Pier that calls no model: it runs the commands it is given and reports what they printed."""

from pier.agents.nop import NopAgent


class Probe(NopAgent):
    def __init__(self, *arguments, commands, **settings):
        super().__init__(*arguments, **settings)
        self.commands = commands

    async def run(self, instruction, environment, context):
        context.metadata = {"instruction": instruction}
        for command in self.commands:
            context.metadata[command] = ((await environment.exec(command)).stdout or "").strip()
