from kvq_plugin.cli import main

main()
