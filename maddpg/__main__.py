from maddpg.commands.main import main

main()
