from maxqwen.cli import main

main()
