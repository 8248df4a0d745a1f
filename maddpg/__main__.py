from maddpg.cli.main import main

main()
